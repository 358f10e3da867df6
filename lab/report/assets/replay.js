// Turns the pages and plays the runs. What is drawn is a function of the events up to one time.
// Text reaches the page only as text nodes.

const MOST_CELLS = 48; // of one partition at a time
const LONG_CALL_MS = 200; // the start of such a call is a step of its own
// The last one that a record has decides its look.
const MARKS = ["delivered", "reordered", "duplicated", "dead-lettered", "lost", "unknown"];

const idOf = (record) => `${record.partition}@${record.offset}`;
const placeOf = (record) => `offset ${record.offset} of partition ${record.partition}`;
const seconds = (ms) => `${(ms / 1000).toFixed(1)} s`;
const isAccepted = (call) => ["accepted", "unanswered"].includes(call.outcome);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** Adds an event for the start of each long call, and names the group's members. */
function prepare({ events: recorded, moments }) {
  // A moment's sentence would hide the timeline's next step, which often follows at once.
  const taken = new Set(moments.slice(0, -1).map((it) => it.at_ms));
  for (const it of recorded) if (it.kind === "step" && taken.has(it.at_ms)) it.at_ms++;
  const starts = recorded
    .filter((it) => it.kind === "call" && it.took_ms >= LONG_CALL_MS)
    .map((call) => ({ ...call, kind: "calling", at_ms: call.at_ms - call.took_ms }));
  const events = [...recorded, ...starts].sort((one, other) => one.at_ms - other.at_ms);
  const processes = new Set(events.filter((it) => it.kind === "process").map((it) => it.member));
  const numbers = new Map();
  for (const member of events.flatMap((it) => it.members ?? [])) {
    if (!numbers.has(member.id)) numbers.set(member.id, numbers.size + 1);
    // The user's program has client ids of its own, which name its process only if there is just one.
    const [only] = processes.size === 1 ? processes : [`#${numbers.get(member.id)}`];
    member.name = processes.has(member.client_id) ? member.client_id : only;
  }
  return { events, processes };
}

function stateAt(events, time) {
  const state = { partitions: new Map(), records: new Map(), faults: {}, calls: 0, evictions: 0 };
  const get = (map, key, first) => map.get(key) ?? map.set(key, first).get(key);
  for (const event of events) {
    if (event.partition !== undefined) get(state.partitions, event.partition, { end: 0 });
    if (event.at_ms > time) continue;
    const partition = state.partitions.get(event.partition);
    if (event.kind === "faults" || event.kind === "group") state[event.kind] = event;
    else if (event.kind === "eviction") state.evictions++;
    else if (event.kind === "commit") partition.commit = event.offset;
    else if (event.kind === "end") partition.end = Math.max(partition.end, event.offset);
    else if (partition) {
      // The service can see a record before a sample does.
      partition.end = Math.max(partition.end, event.offset + 1);
      const record = get(state.records, idOf(event), { calls: 0, open: 0, marks: [] });
      if (event.kind === "mark") record.marks.push(event.mark);
      if (event.kind === "calling") record.open++;
      if (event.kind === "call") {
        if (event.took_ms >= LONG_CALL_MS) record.open--;
        record.hasFailed = !isAccepted(event);
        record.calls++;
        state.calls++;
      }
    }
  }
  return state;
}

// Sentences

function faultsOf(faults) {
  if (faults.outage_ms) return ["is down: every call fails"];
  const { percent_of_error: failing, fail_first_attempts: first, latency_ms: latency } = faults;
  return [
    failing && `fails ${failing}% of the calls`,
    first && `fails the first ${first} calls for each record`,
    faults.poison?.length && `always refuses ${faults.poison.slice(0, 3).map(placeOf).join(", ")}`,
    faults.poison?.length > 3 && `refuses ${faults.poison.length - 3} more`,
    (faults.failing?.length || faults.failing_keys?.length) && "always fails for some records",
    faults.calls_per_second && `takes ${faults.calls_per_second} calls a second`,
    faults.percent_throttled && `throttles ${faults.percent_throttled}% of the calls`,
    faults.percent_unanswered && `leaves ${faults.percent_unanswered}% of the calls unanswered`,
    latency >= LONG_CALL_MS && `takes ${latency} ms a call`,
  ].filter(Boolean);
}

const serviceOf = (faults) => faultsOf(faults).join(", and ") || "is up";

function groupOf({ members, is_rebalancing }) {
  if (is_rebalancing) return "is rebalancing";
  const holds = ({ name, partitions: all }) =>
    `member ${name} with ${all.length ? `partition${all[1] ? "s" : ""} ${all.join(", ")}` : "no partition"}`;
  return members.length ? `has ${members.map(holds).join("; ")}` : "has no member";
}

const OUTCOMES = {
  accepted: "the service accepts it",
  unanswered: "the service accepts it, and never answers",
  disconnected: "the service drops the connection",
  abandoned: "the caller is gone before the work is done",
};

const callOf = (it) =>
  `Member ${it.member}, call ${it.attempt} for ${placeOf(it)}${it.key ? ` (key ${it.key})` : ""}`;

const SENTENCES = {
  step: (it) => `Timeline: ${it.text}.`,
  process: (it) =>
    ({ ended: `Member ${it.member} has exited.`, crashed: `Member ${it.member} crashes.` })[it.state],
  faults: (it) => `The service ${serviceOf(it)}.`,
  end: (it) => it.offset > 0 && `Partition ${it.partition} has records up to offset ${it.offset - 1}.`,
  commit: (it) => `The commit of partition ${it.partition} is now ${it.offset}.`,
  calling: (it) => `${callOf(it)} begins.`,
  call: (it) => `${callOf(it)}: ${OUTCOMES[it.outcome] ?? `it fails with ${it.outcome.failed}`}.`,
  mark: (it) => `The record at ${placeOf(it)} is ${it.mark}.`,
  group: (it) => `The group ${groupOf(it)}.`,
  eviction: () => "That is an eviction.",
};

function sentenceOf(events) {
  const called = new Set(events.filter((it) => it.kind === "call").map(idOf));
  const news = events.filter((it) => it.mark !== "delivered" || !called.has(idOf(it)));
  news.sort((one, other) => (other.kind === "step") - (one.kind === "step"));
  const sentences = news.map((it) => SENTENCES[it.kind](it)).filter(Boolean);
  return sentences.slice(0, 2).join(" ") + (sentences.length > 2 ? " …" : "");
}

// Drawing

function drawCell(record, offset, isFocus) {
  const { marks = [], calls = 0, open = 0, hasFailed } = record ?? {};
  const look = MARKS.findLast((it) => marks.includes(it)) ?? (hasFailed ? "failed" : "pending");
  const cell = element("span", `cell ${look}`, offset);
  cell.classList.toggle("calling", open > 0);
  cell.classList.toggle("focus", isFocus);
  if (calls > 1) cell.append(element("small", "", `×${calls}`));
  cell.role = "img";
  cell.title = `offset ${offset}: ${look}, calls: ${calls}`;
  return cell;
}

/** A long partition shows the stretch around the record in focus, or else around its commit. */
function drawPartition(number, { end, commit }, records, focus) {
  const middle = focus?.partition === number ? focus.offset : (commit ?? 0);
  const first = Math.max(0, Math.min(Math.round(middle / 16) * 16 - MOST_CELLS / 2, end - MOST_CELLS));
  const last = Math.min(end, first + MOST_CELLS);
  const cells = element("div", "cells", first > 0 ? element("span", "note", `${first} before`) : "");
  for (let offset = first; offset <= last; offset++) {
    const id = idOf({ partition: number, offset });
    if (offset === commit) cells.append(element("i", "commit"));
    if (offset < last) cells.append(drawCell(records.get(id), offset, id === (focus && idOf(focus))));
  }
  if (last < end) cells.append(element("span", "note", `${end - last} more`));
  const label = [element("b", "", `Partition ${number}`), " ", element("span", "", `commit ${commit ?? "none"}`)];
  return element("div", "partition", element("div", "label", ...label), cells);
}

function drawCounts({ partitions, records, calls, evictions }) {
  const marks = [...records.values()].flatMap((it) => it.marks);
  const lag = [...partitions.values()].reduce((sum, it) => sum + Math.max(0, it.end - (it.commit ?? 0)), 0);
  const counts = MARKS.map((mark) => [mark, marks.filter((it) => it === mark).length]);
  return [["lag", lag], ["calls", calls], ...counts, ["evictions", evictions]]
    .filter(([name, count]) => count > 0 || ["lag", "calls", "delivered", "lost"].includes(name))
    .map(([name, count]) => element("span", count > 0 ? name : "", `${name} `, element("b", "", count), " "));
}

/** The whole run from left to right: a lane for the service, each member, the group and the commits. */
function drawLanes(events, processes, end) {
  const of = (kind, member) => events.filter((it) => it.kind === kind && it.member === member);
  const ticks = (look, all) => all.map((it) => [look, it.at_ms - (it.took_ms ?? 0), it.at_ms]);
  const spans = (all, look) => all.map((it, index) => [look(it), it.at_ms, all[index + 1]?.at_ms ?? end]);
  const lane = (name, bars) => {
    // Bars that would cover each other are drawn once.
    const percent = (ms) => `${((100 * ms) / end).toFixed(1)}%`;
    const placed = bars.filter(([look]) => look).map(([look, from, to]) => [look, percent(from), percent(to - from)]);
    const drawn = [...new Map(placed.map((it) => [it.join(), it])).values()].map(([look, left, width]) => {
      const bar = element("i", look);
      Object.assign(bar.style, { left, width });
      return bar;
    });
    return [element("span", "", name), element("div", "lane", ...drawn)];
  };
  const memberLane = (member) => {
    const calls = of("call", member);
    const life = spans(of("process", member), (it) => ["running", "frozen"].includes(it.state) && it.state);
    const failed = calls.filter((it) => !isAccepted(it));
    return lane(`member ${member}`, [...life, ...ticks("refused", failed), ...ticks("accepted", calls.filter(isAccepted))]);
  };
  const group = spans(of("group"), (it) => (it.is_rebalancing ? "rebalancing" : it.members.length > 0 && "running"));
  return [
    ...lane("faults", spans(of("faults"), (it) => faultsOf(it).length > 0 && "fault")),
    ...[...processes].flatMap(memberLane),
    ...lane("group", [...group, ...ticks("evicted", of("eviction"))]),
    ...lane("commits", ticks("committed", of("commit"))),
  ];
}

// Playing

class Player {
  constructor(root, view) {
    const recording = JSON.parse(root.querySelector("script").textContent);
    const { events, processes } = prepare(recording);
    Object.assign(this, { view, events, moments: recording.moments, time: 0, timer: null });
    this.part = (name) => root.querySelector(`.${name}`);
    this.root = root;
    this.end = events.at(-1).at_ms;
    const told = events.filter((it) => SENTENCES[it.kind](it));
    this.steps = [...new Set([0, ...[...told, ...this.moments].map((it) => it.at_ms)])].sort((a, b) => a - b);

    this.part("lanes").append(...drawLanes(events, processes, this.end));
    const marks = new Set(["pending", "failed", ...events.map((it) => it.mark ?? it.kind)]);
    for (const it of root.querySelectorAll("[data-mark]")) it.hidden = !marks.has(it.dataset.mark);
    this.part("scrub").max = this.end;
    this.part("scrub").oninput = (event) => this.show(event.target.valueAsNumber);
    this.part("scrub").onchange = () => this.stopAt(this.time);
    this.part("play").onclick = () => this.toggle();
    this.part("back").onclick = () => this.step(-1);
    this.part("forward").onclick = () => this.step(1);
  }

  /** `place` is a moment's name, or a time in seconds. */
  open(place) {
    this.show(this.moments.find((it) => it.name === place)?.at_ms ?? Math.round(1000 * place || 0));
  }

  step(direction, times = this.steps) {
    const next = direction > 0 ? times.find((it) => it > this.time) : times.findLast((it) => it < this.time);
    this.stopAt(next ?? (direction > 0 ? this.end : 0));
  }

  stopAt(time) {
    this.show(time);
    const place = this.moments.find((it) => it.at_ms === time)?.name ?? time / 1000;
    history.replaceState(null, "", `#${this.view}/${place}`);
  }

  toggle() {
    if (this.timer) this.stopAt(this.time);
    else this.playFrom(this.time === this.end ? 0 : this.time);
  }

  /** Slows a burst down and cuts a silence short, so that both can be followed. */
  playFrom(time) {
    const speed = this.part("speed").value;
    const shortest = Math.min(250, 15_000 / this.steps.length);
    const stop = this.moments.find((it) => it.at_ms > time).at_ms;
    let [next, wait] = [time, 0];
    for (const step of this.steps.filter((it) => it > time && it <= stop)) {
      wait += Math.min(Math.max(step - next, shortest), 700) / speed;
      next = step;
      if (wait >= 40) break;
    }
    this.show(time, setTimeout(() => (next === stop ? this.stopAt(next) : this.playFrom(next)), wait));
  }

  pause() {
    clearTimeout(this.timer);
    this.timer = null;
  }

  show(wanted, timer = null) {
    this.pause();
    const time = Math.min(Math.max(wanted, 0), this.end);
    Object.assign(this, { time, timer });
    const state = stateAt(this.events, time);
    const stepped = this.steps.findLast((it) => it <= time);
    const now = this.events.filter((it) => it.at_ms === stepped);
    const moments = this.moments.filter((it) => it.at_ms === stepped);
    const focus = moments.find((it) => it.record)?.record ?? now.find((it) => it.member && it.attempt);

    const sentence = this.part("sentence");
    sentence.ariaLive = timer ? "off" : "polite";
    sentence.classList.toggle("moment", moments.length > 0);
    sentence.textContent =
      moments.map((it) => it.sentence).join(" ") || sentenceOf(now) || "Play the run, or step through it.";
    const partitions = [...state.partitions].sort(([one], [other]) => one - other);
    this.part("partitions").replaceChildren(...partitions.map((it) => drawPartition(...it, state.records, focus)));
    this.part("counts").replaceChildren(...drawCounts(state));
    this.part("service").textContent = serviceOf(state.faults);
    this.part("service").classList.toggle("bad", faultsOf(state.faults).length > 0);
    this.part("group").textContent = state.group ? groupOf(state.group) : "has shown no member";
    this.part("play").textContent = timer ? "Pause" : time === this.end ? "Again" : "Play";
    this.part("scrub").value = time;
    this.part("scrub").ariaValueText = this.part("clock").textContent = seconds(time);
    this.root.style.setProperty("--now", `${(100 * time) / this.end}%`);
  }
}

// The pages. An address ends in #VIEW, #VIEW/MOMENT or #VIEW/SECONDS.

const views = [...document.querySelectorAll("[data-view]")];
const players = new Map();
let shown;

function route() {
  const [name, place] = location.hash.slice(1).split("/");
  const view = views.find((it) => it.dataset.view === name) ?? views[0];
  const root = view.querySelector(".replay");
  players.get(shown)?.pause();
  for (const it of views) it.hidden = it !== view;
  const parts = [...document.querySelectorAll(".parts a")];
  const passed = views.slice(0, views.indexOf(view) + 1).map((it) => `#${it.dataset.view}`);
  const part = parts.findLast((it) => passed.includes(it.hash));
  for (const it of parts) it.ariaCurrent = it === part ? "step" : null;
  if (root && !players.has(view)) players.set(view, new Player(root, view.dataset.view));
  players.get(view)?.open(place);
  if (shown) view.querySelector("h1").focus({ preventScroll: true });
  scrollTo(0, 0);
  shown = view;
}

addEventListener("hashchange", route);
// After a click on a language, the arrows should step again. A key's click has no `detail`.
document.querySelector(".languages")?.addEventListener("click", (event) => {
  if (event.detail > 0) setTimeout(() => document.activeElement.blur());
});
addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("select")) return;
  const player = players.get(shown);
  const times = event.shiftKey ? player?.moments.map((it) => it.at_ms) : player?.steps;
  const turn = (rel) => () => shown.querySelector(`[rel=${rel}]`)?.click();
  const keys = { n: turn("next"), p: turn("prev") };
  // A presenter's remote has only these two. They scroll first, where there is more to see.
  const isAtBottom = scrollY + innerHeight >= document.documentElement.scrollHeight - 1;
  if (player && player.time < player.end) keys.pagedown = () => player.toggle();
  else if (isAtBottom) keys.pagedown = keys.n;
  if (scrollY === 0) keys.pageup = keys.p;
  if (player && !event.target.matches("[type=radio]")) {
    keys.arrowleft = () => player.step(-1, times);
    keys.arrowright = () => player.step(1, times);
    keys.home = () => player.stopAt(0);
    keys.end = () => player.stopAt(player.end);
    if (!event.target.matches("button, summary")) keys[" "] = () => player.toggle();
  }
  const action = keys[event.key.toLowerCase()];
  if (action) {
    event.preventDefault();
    action();
  }
});
route();
