// The REST client. All URLs are relative, so that the page also works behind a reverse proxy with a path prefix.

const CSRF_HEADERS = { "X-Requested-With": "crosscam" };
const NETWORK_ERROR = {
  code: "no_answer",
  message: "The service did not answer. Check that it is running, then try again.",
};

export class ApiError extends Error {
  constructor(status, body) {
    super(body?.message ?? `The service answered with the status ${status}. Try again in a moment.`);
    this.status = status;
    this.code = body?.code;
    this.details = body;
  }
}

const listNonEmptyEntries = (fields) => Object.entries(fields).filter(([, value]) => value != null && value !== "");

export function appendQuery(path, query = {}) {
  const queryString = new URLSearchParams(listNonEmptyEntries(query)).toString();
  return queryString ? `${path}?${queryString}` : path;
}

/** Convert a root-relative URL from a response to a page-relative URL. */
export const toRelativeUrl = (url) => url.replace(/^\//, "");
export const getCameraPath = (name) => `cameras/${encodeURIComponent(name)}`;

function buildFormData(fields) {
  const form = new FormData();
  for (const [name, value] of listNonEmptyEntries(fields)) form.append(name, value);
  return form;
}

function handleErrorResponse(status, body, path) {
  if (status === 401 && path !== "session") dispatchEvent(new Event("signed-out"));
  return new ApiError(status, body);
}

export async function sendRequest(method, path, { json, form, headers, signal } = {}) {
  let response;
  try {
    response = await fetch(`v1/${path}`, {
      method,
      signal,
      headers: { ...CSRF_HEADERS, ...(json && { "Content-Type": "application/json" }), ...headers },
      body: form ? buildFormData(form) : json && JSON.stringify(json),
    });
  } catch {
    signal?.throwIfAborted();
    throw new ApiError(0, NETWORK_ERROR);
  }
  const body = await response.json().catch(() => null);
  signal?.throwIfAborted();
  if (!response.ok) throw handleErrorResponse(response.status, body, path);
  if (body === null && response.status !== 204) throw new ApiError(0, NETWORK_ERROR);
  return body;
}

export const getJson = (path, query, signal) => sendRequest("GET", appendQuery(path, query), { signal });
/** With a `version`, the service refuses the request if the resource has changed since it was read. */
const buildPrecondition = (version) => version && { "If-Match": `"${version}"` };
export const postJson = (path, json, version) =>
  sendRequest("POST", path, { json, headers: buildPrecondition(version) });
export const patchJson = (path, json, version) =>
  sendRequest("PATCH", path, { json, headers: buildPrecondition(version) });
export const deleteResource = (path, version) => sendRequest("DELETE", path, { headers: buildPrecondition(version) });
export const postForm = (path, form, signal, headers) => sendRequest("POST", path, { form, signal, headers });

/** Like `postForm`, but calls `onProgress` with the uploaded fraction, which only XMLHttpRequest reports. */
export function uploadForm(path, form, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.open("POST", `v1/${path}`);
    for (const header of Object.entries(CSRF_HEADERS)) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () =>
      request.status < 300
        ? resolve(request.response)
        : reject(handleErrorResponse(request.status, request.response, path));
    request.onerror = () => reject(new ApiError(0, NETWORK_ERROR));
    request.onabort = () => reject(signal.reason);
    signal.onabort = () => request.abort();
    request.send(buildFormData(form));
  });
}
