// Follows a live page: asks for it again, and puts the answer in the place of the old one.

// The token has become a cookie. Without it, the address is safe to send on.
const address = new URL(location);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

const PAUSE_MS = 3000;
const PATIENCE_MS = 20000;

const main = document.querySelector("main");
const stale = document.querySelector("#stale");
const button = document.querySelector("#follow");
let shown = main.innerHTML;
let answeredAt = new Date();

const following = () => button.getAttribute("aria-pressed") === "true";

button.addEventListener("click", () => {
  button.setAttribute("aria-pressed", !following());
  button.textContent = following() ? "Live" : "Paused";
});

// What the reader types, selects or drags must not vanish under their hands.
function inUse() {
  const fields = [...main.querySelectorAll("input:not([type=hidden])")];
  const options = [...main.querySelectorAll("option[selected]")];
  return (
    document.activeElement.matches("input, select") ||
    fields.some((field) => field.value !== field.defaultValue) ||
    options.some((option) => !option.selected) ||
    !getSelection().isCollapsed ||
    main.matches(":active")
  );
}

function replace(page) {
  const fresh = page.querySelector("main");
  main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  if (fresh.innerHTML === shown) return;
  shown = fresh.innerHTML;
  const stops = () => [...main.querySelectorAll("a, button, [tabindex]")];
  const twins = (element) => stops().filter((each) => each.href === element.href);
  const focused = document.activeElement;
  const place = twins(focused).indexOf(focused);
  main.replaceChildren(...fresh.childNodes);
  document.title = page.title;
  twins(focused)[place]?.focus({ preventScroll: true });
}

async function refresh() {
  let reason = "The server of these pages does not answer.";
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    // What was known is worth more than a message, as long as it says how old it is.
    if (answer.ok || main.querySelector("#reason")) {
      if (!inUse()) replace(page);
      answeredAt = new Date();
      stale.hidden = true;
      return;
    }
    reason = page.querySelector("#reason").textContent;
  } catch {
    // The reason above holds, also for a proxy's own page of error.
  }
  stale.textContent = `${reason} This is how things stood at ${answeredAt.toLocaleTimeString()}.`;
  stale.hidden = false;
}

while (main.hasAttribute("data-live")) {
  button.hidden = false;
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  if (following() && !document.hidden) await refresh();
}
button.hidden = true;
