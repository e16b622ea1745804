// Keeps a page current: asks for it again every few seconds, and says whether that works.

import { patch } from "./patch.js";

const PAUSE_MS = 3000;
const PATIENCE_MS = 20000;
// A page that is slow to make takes at most a fifth of its server's time.
const PAUSE_PER_ANSWER_TIME = 4;

// The token has become a cookie. Without it, the address is safe to send on.
const address = new URL(location);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

const main = document.querySelector("main");
const notice = document.querySelector("#stale");
const button = document.querySelector("#follow");
let shownAt = new Date();
let paused = false;
// Why the latest answer could not be shown, if it could not.
let trouble = "";

function showState() {
  const state = paused ? "Paused" : trouble || "failed" in main.dataset ? "Not live" : "Live";
  button.textContent = button.dataset.state = state;
  button.setAttribute("aria-pressed", !paused);
  const reason = paused ? "Paused." : trouble;
  const age = shownAt.toDateString() === new Date().toDateString() ? shownAt.toLocaleTimeString() : shownAt.toLocaleString();
  const text = reason && `${reason} This is how things stood at ${age}.`;
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
}

// Returns why not, if the page could not be brought up to date.
async function refresh() {
  const silent = "The server of these pages does not answer.";
  let answer, text;
  try {
    answer = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    text = await answer.text();
  } catch {
    return silent;
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  const fresh = page.querySelector("main#main");
  // Not one of our pages: a refused token's line, or a proxy's own page.
  if (!fresh) return answer.status === 401 && text.length < 200 ? text.trim() : silent;
  // What was known is worth more than a message, as long as it says how old it is.
  const reason = page.querySelector("#reason");
  if (reason && !main.querySelector("#reason")) return `${page.querySelector("h1").textContent}. ${reason.textContent}`;
  if (!paused) {
    patch(main, fresh);
    document.title = page.title;
    shownAt = new Date();
  }
  return "";
}

let wake = () => {};
button.addEventListener("click", () => {
  paused = !paused;
  if (paused) showState();
  wake();
});
// Also when Back brings the page out of the browser's cache.
document.addEventListener("visibilitychange", () => wake());

showState();
button.hidden = false;
for (let pause = PAUSE_MS; ; ) {
  await new Promise((resolve) => setTimeout((wake = resolve), pause));
  if (paused || document.hidden) continue;
  const started = performance.now();
  trouble = await refresh();
  showState();
  pause = trouble ? PAUSE_MS : Math.max(PAUSE_MS, PAUSE_PER_ANSWER_TIME * (performance.now() - started));
}
