// Helpers for timers and overlapping requests.

export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/**
 * Create a tracker that detects stale responses. Call the returned function when a request starts: its result is a
 * predicate that is true until the next request starts.
 */
export function createRequestTracker() {
  let latestRequestId = 0;
  return () => {
    const requestId = ++latestRequestId;
    return () => requestId === latestRequestId;
  };
}
