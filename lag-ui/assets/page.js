// The server renders everything. This fetches it again each second, changes only what differs
// (so focus, a selection and a dragged slider stay as they are), and sends the controls' changes.
"use strict";

const REFRESH_MS = 1000;
const NOTICE_MS = 8000;
const SLIDER_PAUSE_MS = 300;
const byId = (id) => document.getElementById(id);

let selected = null; // the group, partition and offset of the open record
let dragged = null; // the slider under the pointer
let changes = Promise.resolve(); // the controls' requests, sent in order
let unsent = 0;
let latestRefresh = 0;
let noticeTimer;
const sliderTimers = new Map();

// The group that the controls act on, or "" for all: as in the address, or the group that is
// shown, or the last that was chosen in this tab.
const address = new URLSearchParams(location.search);
let target = address.get("target") ?? address.get("group") ?? sessionStorage.getItem("target") ?? "";

function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const isSlider = old.matches(".slider");
  if (isSlider && (unsent > 0 || sliderTimers.size > 0 || old.contains(dragged))) return;
  for (const name of old.getAttributeNames()) {
    // Whether a <details> is open is the viewer's choice.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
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
  query.set("target", target);
  const held = placeOf(document.activeElement) ?? selected;
  if (held) {
    query.set("held_group", held.group);
    query.set("held_partition", held.partition);
  }
  // A list stands still while one of its rows has the focus.
  const row = document.activeElement.closest("tr[data-key]");
  if (row) query.set("held", row.dataset.key);
  if (row?.dataset.partition) query.set("from", row.parentElement.rows[0].dataset.key.replace("@", "-"));
  const [live, record] = await Promise.all([
    fetchPart(byId("live").dataset.part, query),
    selected && fetchPart("record", selected),
  ]).catch(() => []);
  // The focus may have moved to a row meanwhile, which this answer does not hold.
  if (turn !== latestRefresh || row !== document.activeElement.closest("tr[data-key]")) return;
  byId("offline").hidden = Boolean(live);
  byId("live").classList.toggle("stale", !live);
  if (!live) return;

  const focusedStrip = document.activeElement.closest(".cells");
  morphChildren(byId("live"), live);
  if (byId("target") && byId("target").value !== target) byId("target").value = target;
  if (record && selected) morphChildren(byId("record"), record);
  byId("detail").hidden = !selected;
  // A record that has left its strip hands the focus to the oldest.
  if (focusedStrip && !focusedStrip.contains(document.activeElement)) {
    focusedStrip.querySelector(".cell")?.focus({ preventScroll: true });
  }
  markCells();
}

// The group and the partition of the strip or the row that an element is in.
function placeOf(element) {
  const partition = element.closest("[data-partition]")?.dataset.partition;
  return partition ? { group: element.closest("[data-group]").dataset.group, partition } : null;
}

function selectedCell() {
  if (!selected) return null;
  const group = [...document.querySelectorAll("[data-group]")].find((it) => it.dataset.group === selected.group);
  return group?.querySelector(`[data-partition="${selected.partition}"] .cell[data-key="${selected.offset}"]`);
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
  selected = { ...placeOf(cell), offset: cell.dataset.key };
  // The details open on the other side, so that they do not cover the cell.
  byId("detail").classList.toggle("left", cell.getBoundingClientRect().left > innerWidth / 2);
  markCells();
  refresh();
}

function closeRecord() {
  if (byId("detail").contains(document.activeElement)) selectedCell()?.focus();
  selected = null;
  byId("detail").hidden = true;
  markCells();
}

function notify(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
  clearTimeout(noticeTimer);
  if (text) noticeTimer = setTimeout(() => notify(""), NOTICE_MS);
}

function chooseTarget(group) {
  target = group;
  sessionStorage.setItem("target", group);
  address.set("target", group);
  history.replaceState(null, "", `?${address}`);
  refresh();
}

// Without faults, this resets them. `remark` is shown if it succeeds.
function change(faults, group = target, remark = "") {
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
    notify(refusal ? `Nothing was changed: ${refusal}.` : remark);
    unsent -= 1;
    refresh();
  });
}

// An arrow key makes a change with each step. Only the last is sent.
function changeAfterPause(slider) {
  const [faults, group] = [{ [slider.dataset.fault]: slider.valueAsNumber }, target];
  const send = () => {
    sliderTimers.delete(slider.id);
    change(faults, group);
  };
  clearTimeout(sliderTimers.get(slider.id));
  sliderTimers.set(slider.id, setTimeout(send, SLIDER_PAUSE_MS));
}

function reset({ dataset: { shared } }) {
  for (const timer of sliderTimers.values()) clearTimeout(timer);
  sliderTimers.clear();
  const remark = `Only this group's own faults were reset. Still in force for all groups: ${shared}. Choose all groups to reset that.`;
  change(undefined, target, shared ? remark : "");
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

// Without a secure address there is no clipboard, and the selection is what is left to copy.
async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    notify("The command is copied.");
  } catch {
    notify("The command is selected: copy it with the keyboard.");
  }
}

// The details are last in the document, but take their turn right after their cell.
function tabThroughDetails(event) {
  const cell = selectedCell();
  if (!cell || byId("detail").hidden) return;
  const stops = [...byId("detail").querySelectorAll("a, button")];
  const [from, to] = event.shiftKey ? [stops[0], cell] : [cell, stops[0]];
  if (event.target === from) {
    event.preventDefault();
    to.focus();
  } else if (!event.shiftKey && event.target === stops.at(-1)) {
    cell.focus(); // the browser goes on from there
  }
  markCells();
}

const BUTTONS = {
  copy,
  theme: switchTheme,
  close: closeRecord,
  "end-outage": () => change({ outage_ms: 0 }),
  poison: () => change({ poison_next: 1 }),
  cure: (button) => change({ poison: [], poison_next: 0 }, "all" in button.dataset ? "" : target),
  reset,
};

addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.matches(".cell")) select(button);
  else if (button?.ariaDisabled !== "true") BUTTONS[button?.dataset.action ?? button?.id]?.(button);
});

addEventListener("submit", (event) => {
  if (event.target.id !== "outage") return;
  event.preventDefault();
  change({ outage_ms: byId("seconds").valueAsNumber * 1000 });
});

addEventListener("input", ({ target: input }) => {
  if (input.dataset.fault) input.closest(".slider").querySelector("b").textContent = input.value;
});

addEventListener("change", ({ target: input }) => {
  if (input.dataset.fault) changeAfterPause(input);
  else if (input.id === "target") chooseTarget(input.value);
});

addEventListener("pointerdown", (event) => (dragged = event.target));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (dragged = null));

addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return; // the browser's own, such as Alt+Left
  if (event.key === "Tab") tabThroughDetails(event);
  if (event.key === "Escape" && byId("live")) {
    notify("");
    closeRecord();
  }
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

if (byId("target")) byId("target").value = target;
if (byId("live")) keepFresh();
const wanted = document.querySelector(".wanted .cell");
if (wanted) select(wanted);
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
