/** Navigate to `hash`, and re-render the view even if `hash` is already current. */
export function navigateTo(hash) {
  if (location.hash === hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = hash;
}
