// Reads a plot's values with the pointer, a tap or the arrow keys, zooms by dragging, and moves through
// the heat map's rows and the ranks. The pages work without it.

const LEAST_DRAG_PERCENT = 2;
const GAP_PX = 6;
const MOVES = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function readingsOf(area) {
  // A live page changes them.
  if (area.parsed !== area.dataset.readings) area.readings = JSON.parse((area.parsed = area.dataset.readings));
  return area.readings;
}

function percentOf(event, area) {
  const box = area.getBoundingClientRect();
  return clamp((100 * (event.clientX - box.left)) / box.width, 0, 100);
}

function overlay(area, name) {
  const found = area.querySelector(`.${name}`) ?? area.appendChild(document.createElement("div"));
  found.className ||= name;
  found.toggleAttribute("data-overlay", true);
  return found;
}

function read(area, index) {
  if (!readingsOf(area).length) return;
  area.index = clamp(index, 0, readingsOf(area).length - 1);
  const [percent, text] = readingsOf(area)[area.index];
  const label = overlay(area, "reading");
  overlay(area, "cursor").style.left = `${percent}%`;
  label.setAttribute("role", "status");
  label.textContent = text;
  // Beside the cursor where there is room, and always within the plot.
  const [at, width] = [(area.clientWidth * percent) / 100, label.offsetWidth + GAP_PX];
  label.style.translate = `${clamp(percent > 50 ? at - width : at + GAP_PX, 0, Math.max(0, area.clientWidth - width))}px`;
}

function readAtPointer(event) {
  const area = event.target.closest?.("[data-readings]");
  if (!area) return;
  const pointer = percentOf(event, area);
  const distances = readingsOf(area).map(([percent]) => Math.abs(percent - pointer));
  read(area, distances.indexOf(Math.min(...distances)));
  // A finger does not hover, so the reading stays for as long as the plot has the focus.
  if (event.pointerType !== "mouse") area.focus({ preventScroll: true });
}

// An element, and the percent of its width at which the drag began.
let drag = null;

document.addEventListener("pointerdown", (event) => {
  readAtPointer(event);
  const area = event.target.closest("[data-first]");
  const drags = area && event.pointerType === "mouse" && !event.button && !event.target.href;
  drag = drags ? { area, start: percentOf(event, area) } : null;
});

document.addEventListener("pointermove", (event) => {
  readAtPointer(event);
  if (drag) {
    const end = percentOf(event, drag.area);
    const [left, width] = [Math.min(drag.start, end), Math.abs(drag.start - end)];
    overlay(drag.area, "chosen").style.cssText = `left: ${left}%; width: ${width}%`;
  }
});

document.addEventListener("pointerup", (event) => {
  if (!drag) return;
  const { area, start } = drag;
  const end = percentOf(event, area);
  drag = null;
  overlay(area, "chosen").remove();
  if (Math.abs(end - start) < LEAST_DRAG_PERCENT) return;
  const [first, last] = [area.dataset.first, area.dataset.last].map(Number);
  const step = (percent) => first + ((last - first) * percent) / 100;
  const form = document.querySelector("#zoom");
  form.elements.from.value = Math.floor(step(Math.min(start, end)));
  form.elements.to.value = Math.ceil(step(Math.max(start, end)));
  form.requestSubmit();
});

document.addEventListener("keydown", (event) => {
  const move = MOVES[event.key];
  const { target } = event;
  if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
  if (target.matches("[data-readings]")) {
    read(target, (target.index ?? readingsOf(target).length) + move);
  } else if (target.parentElement?.matches("[data-arrows]")) {
    const links = [...target.parentElement.querySelectorAll("a:not(.mark)")];
    const inLine = links.filter((link) => link.offsetTop === links[0].offsetTop).length;
    const stride = /Arrow(Up|Down)/.test(event.key) ? inLine : 1;
    const next = links[clamp(links.indexOf(target) + move * stride, 0, links.length - 1)];
    for (const link of links) link.tabIndex = link === next ? 0 : -1;
    next.focus();
  } else {
    return;
  }
  event.preventDefault();
});
