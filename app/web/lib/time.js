// Time formatting and parsing in the browser's time zone, and timers.

const createFormatter = (options) => {
  const formatter = new Intl.DateTimeFormat(undefined, options);
  return (time) => formatter.format(new Date(time));
};

export const formatTime = createFormatter({ timeStyle: "medium" });
export const formatShortTime = createFormatter({ timeStyle: "short" });
export const formatShortDate = createFormatter({ day: "numeric", month: "short" });
const formatFullDate = createFormatter({ dateStyle: "medium" });

export function formatDay(time) {
  const getStartOfDay = (timestamp) => new Date(timestamp).setHours(0, 0, 0, 0);
  const daysAgo = Math.round((getStartOfDay(Date.now()) - getStartOfDay(time)) / 86_400_000);
  return ["Today", "Yesterday"][daysAgo] ?? formatFullDate(time);
}

export const formatDateTime = (time) => `${formatDay(time)}, ${formatTime(time)}`;
export const formatShortDateTime = (time) =>
  formatDay(time) === "Today" ? formatTime(time) : `${formatShortDate(time)}, ${formatShortTime(time)}`;
export const compareStartTimes = (a, b) => Date.parse(a.start) - Date.parse(b.start);

export function formatDuration(start, end) {
  const seconds = Math.max(1, Math.round((new Date(end) - new Date(start)) / 1000));
  if (seconds < 120) return `${seconds} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Convert `time` to the value of a datetime-local input. `parseInputValue` is the inverse. */
export function formatInputValue(time) {
  const parsedTime = new Date(time);
  return isNaN(parsedTime)
    ? ""
    : new Date(parsedTime - parsedTime.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}
export const parseInputValue = (value) => (value ? new Date(value).toISOString() : undefined);

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Run `task` periodically while the tab is visible, until `signal` aborts. Errors are ignored. */
export async function runPeriodically(milliseconds, signal, task) {
  await sleep(milliseconds);
  while (!signal.aborted) {
    if (!document.hidden) await Promise.resolve(task()).catch(() => {});
    await sleep(milliseconds);
  }
}
