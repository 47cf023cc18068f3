// The pages work without this. It keeps them current, shows times in the reader's zone, and
// shows a form's error inside the form.
"use strict";

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const ACTOR = "amends-actor";
// Each region as the server last sent it, before its times were rewritten.
const received = new Map();

function age(date) {
  const seconds = (Date.now() - date) / 1000;
  const unit = UNITS.find(([size]) => Math.abs(seconds) >= size);
  if (!unit) return "just now";
  const amount = `${Math.floor(Math.abs(seconds) / unit[0])} ${unit[1]}`;
  return seconds > 0 ? `${amount} ago` : `in ${amount}`;
}

function clock(date) {
  const shifted = new Date(date - date.getTimezoneOffset() * 60000);
  return shifted.toISOString().slice(0, 19).replace("T", " ");
}

function showTimes() {
  for (const element of document.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    const text = element.dataset.style === "age" ? age(date) : clock(date);
    if (element.textContent !== text) {
      element.textContent = text;
      element.title = element.dateTime;
    }
  }
}

async function load(address, options) {
  const response = await fetch(address, options);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const problem = page.getElementById("problem")?.textContent;
  return { response, page, problem: problem ?? `The coordinator answered ${response.status}.` };
}

function isInUse(region) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && region.contains(selection.anchorNode);
  return isSelected || region.querySelector(":popover-open") !== null;
}

// Says whether the region had to be left as it was.
function replace(fresh) {
  const old = document.getElementById(fresh.id);
  if (!old || received.get(fresh.id) === fresh.outerHTML) return false;
  if (isInUse(old)) return true;
  received.set(fresh.id, fresh.outerHTML);
  const controls = (region) => [...region.querySelectorAll("a, button, summary")];
  const focused = controls(old).find((control) => control === document.activeElement);
  const opened = [...old.querySelectorAll("details[open]")].map((details) => details.id);
  const scrolled = old.querySelector(".scroll")?.scrollLeft;
  old.replaceWith(fresh);
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
  if (scrolled) fresh.querySelector(".scroll")?.scrollTo(scrolled, 0);
  const twin = controls(fresh).find((control) => control.outerHTML === focused?.outerHTML);
  twin?.focus({ preventScroll: true });
  return false;
}

async function keepCurrent() {
  const offline = document.getElementById("offline");
  let every = Number(document.querySelector("[data-every]")?.dataset.every);
  let took = 0;
  while (every) {
    // A page that is slow to make is asked for less often.
    await new Promise((resume) => setTimeout(resume, Math.max(every, Math.min(5 * took, 10000))));
    if (document.hidden) continue;
    const began = performance.now();
    let trouble = "";
    try {
      const signal = AbortSignal.timeout(15000);
      const { response, page, problem } = await load(location.href, { signal });
      if (response.status === 401) return location.reload();
      if (response.ok) {
        const goesOn = page.querySelector("[data-every]") !== null;
        const left = [...page.querySelectorAll("[data-live]")].filter(replace);
        if (!goesOn && !left.length) every = 0;
        showTimes();
      } else {
        trouble = problem;
      }
    } catch {
      trouble = "The coordinator does not answer.";
    }
    offline.textContent = `This page is out of date. ${trouble}`;
    offline.hidden = !trouble;
    took = performance.now() - began;
  }
}

async function submit(event) {
  const form = event.target;
  if (!form.matches("[popover]")) return;
  event.preventDefault();
  const error = form.querySelector("[role=alert]");
  const button = form.querySelector("button:not([type])");
  const body = new URLSearchParams(new FormData(form));
  localStorage.setItem(ACTOR, body.get("actor"));
  button.disabled = true;
  try {
    const { response, problem } = await load(form.action, { method: "POST", body });
    if (response.ok) return location.replace(response.url);
    error.textContent = problem;
  } catch {
    error.textContent = "The coordinator did not answer, so this may or may not have happened.";
  }
  error.hidden = button.disabled = false;
}

function fillInName(event) {
  const input = event.target.querySelector("input[name=actor]");
  if (input && !input.value) input.value = localStorage.getItem(ACTOR) ?? "";
}

for (const region of document.querySelectorAll("[data-live]")) {
  received.set(region.id, region.outerHTML);
}
if (document.getElementById("notice")) {
  // So that a reload, or a copied link, does not say it again.
  const address = new URL(location.href);
  address.searchParams.delete("notice");
  history.replaceState(null, "", address);
}
document.addEventListener("submit", submit);
document.addEventListener("beforetoggle", fillInName, true);
showTimes();
setInterval(showTimes, 1000);
keepCurrent();
