// Publish-subscribe messaging between modules.

const bus = new EventTarget();

export const emitEvent = (type, detail) => bus.dispatchEvent(new CustomEvent(type, { detail }));
export const addListener = (type, listener) => bus.addEventListener(type, (event) => listener(event.detail));
