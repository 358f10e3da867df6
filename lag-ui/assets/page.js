// The server renders everything. This fetches it again each second, changes only what differs
// (so focus, a selection and a dragged slider stay as they are), and sends the controls' changes.
"use strict";

const REFRESH_MS = 1000;
const byId = (id) => document.getElementById(id);

let selected = null; // the group, partition and offset of the open record
let shown = null; // the selection that the details are of
let dragged = null; // the slider under the pointer
let changes = Promise.resolve(); // the controls' requests, sent in order
let unsent = 0;
let latestRefresh = 0;

function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const isSlider = old.matches(".slider");
  if (isSlider && (unsent > 0 || old.contains(dragged))) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
  if (isSlider) old.control.value = old.control.defaultValue;
}

// Children are matched by data-key, or else by their order.
function morphChildren(old, fresh) {
  const identities = (parent) => {
    let index = 0;
    const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? `#${index++}`}`;
    return new Map([...parent.childNodes].map((node) => [identity(node), node]));
  };
  const [have, want] = [identities(old), identities(fresh)];
  for (const [identity, node] of have) {
    if (!want.has(identity)) node.remove();
  }
  let next = old.firstChild;
  for (const [identity, wanted] of want) {
    const node = have.get(identity) ?? wanted;
    if (node !== wanted && (!node.isEqualNode(wanted) || node.querySelector?.(".slider") || node.matches?.(".slider"))) {
      morph(node, wanted);
    }
    // Moving an element takes its focus away, so its neighbours move around it instead.
    if (node.contains(document.activeElement)) {
      while (next && next !== node) {
        const passed = next;
        next = next.nextSibling;
        passed.remove();
      }
    }
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
  }
}

async function fetchPart(name, query) {
  const url = `/parts/${name}?${new URLSearchParams(query)}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) return null;
  const template = document.createElement("template");
  template.innerHTML = await response.text();
  return template.content;
}

async function refresh() {
  const turn = ++latestRefresh;
  const query = new URLSearchParams(location.search);
  query.set("target", byId("target")?.value ?? "");
  const [live, record] = await Promise.all([
    fetchPart("live", query),
    selected && fetchPart("record", selected),
  ]).catch(() => []);
  if (turn !== latestRefresh) return;
  byId("offline").hidden = Boolean(live);
  byId("live").classList.toggle("stale", !live);
  if (!live) return;

  const focusedStrip = document.activeElement.closest(".cells");
  morphChildren(byId("live"), live);
  // A record that has left its strip keeps its last details, and hands the focus to the oldest.
  if (record && selected) morphChildren(byId("record"), record);
  else if (selected !== shown) byId("record").textContent = "That record has already left its strip.";
  shown = selected;
  byId("detail").hidden = !selected;
  if (focusedStrip && !focusedStrip.contains(document.activeElement)) {
    focusedStrip.querySelector(".cell")?.focus({ preventScroll: true });
  }
  markCells();
}

function selectedCell() {
  if (!selected) return null;
  const card = [...document.querySelectorAll(".card")].find((card) => card.dataset.group === selected.group);
  return card?.querySelector(`[data-partition="${selected.partition}"] .cell[data-key="${selected.offset}"]`);
}

function markCells() {
  document.querySelector(".cell[aria-current]")?.removeAttribute("aria-current");
  selectedCell()?.setAttribute("aria-current", "true");
  // Tab must leave a strip, not land on its other stop.
  for (const cell of document.activeElement.closest(".cells")?.querySelectorAll(".cell") ?? []) {
    cell.tabIndex = cell === document.activeElement ? 0 : -1;
  }
}

function select(cell) {
  selected = {
    group: cell.closest(".card").dataset.group,
    partition: cell.closest(".strip").dataset.partition,
    offset: cell.dataset.key,
  };
  // The details open on the other side, so that they do not cover the cell.
  byId("detail").classList.toggle("left", cell.getBoundingClientRect().left > innerWidth / 2);
  markCells();
  refresh();
}

function closeRecord() {
  if (byId("detail").contains(document.activeElement)) selectedCell()?.focus();
  selected = shown = null;
  byId("detail").hidden = true;
  markCells();
}

// Without faults, this resets them.
function change(faults) {
  const group = byId("target").value;
  unsent += 1;
  latestRefresh += 1; // an answer that is on its way predates this change
  changes = changes.then(async () => {
    let refusal = "";
    try {
      const response = await fetch(`/api/faults?${new URLSearchParams(group ? { group } : {})}`, {
        method: faults ? "PATCH" : "DELETE",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(faults),
      });
      if (!response.ok) refusal = (await response.json()).error;
    } catch {
      refusal = "the page's server does not answer";
    }
    byId("refusal").textContent = `Nothing was changed: ${refusal}.`;
    byId("refusal").hidden = !refusal;
    unsent -= 1;
    refresh();
  });
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

const BUTTONS = {
  theme: switchTheme,
  close: closeRecord,
  "end-outage": (button) => button.ariaDisabled !== "true" && change({ outage_ms: 0 }),
  poison: () => change({ poison_next: 1 }),
  reset: () => change(),
};

addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.matches(".cell")) select(button);
  else BUTTONS[button?.id]?.(button);
});

addEventListener("submit", (event) => {
  if (event.target.id !== "outage") return;
  event.preventDefault();
  change({ outage_ms: byId("seconds").valueAsNumber * 1000 });
});

addEventListener("input", ({ target }) => {
  if (target.dataset.fault) target.closest(".slider").querySelector("b").textContent = target.value;
});

addEventListener("change", ({ target }) => {
  if (target.dataset.fault) change({ [target.dataset.fault]: target.valueAsNumber });
  else if (target.id === "target") refresh();
});

addEventListener("pointerdown", ({ target }) => (dragged = target));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (dragged = null));

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && selected) closeRecord();
  const cells = [...(event.target.closest(".cells")?.querySelectorAll(".cell") ?? [])];
  const at = cells.indexOf(event.target);
  const cell = cells[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: cells.length - 1 }[event.key]];
  if (!cell) return;
  event.preventDefault();
  cell.focus();
  if (selected) select(cell);
  else markCells();
});

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}

if (byId("live")) setTimeout(keepFresh, REFRESH_MS);
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
