// The requests of one enrollment attempt. The server stores the finger only on `confirm`, and ends a guided
// enrollment 5 s after the last heartbeat. The lease exists only in this page's memory, so no other tab can renew it.
import { requestJson } from "./api.js";
import { sleep } from "./timing.js";

const CANCEL_ATTEMPT_COUNT = 20;
const CANCEL_RETRY_DELAY_MS = 250;
const UPLOAD_TIMEOUT_MS = 300_000;

export class EnrollmentLease {
  value = crypto.getRandomValues(new BigUint64Array(2)).join("-");
  #uploadController = new AbortController();

  startCapture(request) {
    return requestJson("POST", "enrolment", { body: { ...request, lease: this.value } });
  }

  uploadImages(request, images) {
    const signal = AbortSignal.any([this.#uploadController.signal, AbortSignal.timeout(UPLOAD_TIMEOUT_MS)]);
    return requestJson("POST", "enrolment/images", { body: { ...request, images, lease: this.value }, signal });
  }

  confirm() {
    return requestJson("POST", "enrolment/confirmation", { body: { lease: this.value } });
  }

  /** Cancel, with retries. Resolve to the final enrollment, or to null if the server has none or is unreachable. */
  async cancel() {
    this.#uploadController.abort();
    for (let attempt = 0; attempt < CANCEL_ATTEMPT_COUNT; attempt++) {
      try {
        return await requestJson("DELETE", "enrolment", { query: { lease: this.value }, keepalive: true });
      } catch (error) {
        if (error.status) break;
        await sleep(CANCEL_RETRY_DELAY_MS);
      }
    }
    return null;
  }
}
