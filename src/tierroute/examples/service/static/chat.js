// The server renders the chat. This sends messages, shows their progress, and copies in what is new on the page.

const [lines, sending, progress, problem, retry, composer, scroller] =
  ["lines", "sending", "progress", "problem", "retry", "composer", "scroller"].map((id) => document.getElementById(id));
const box = composer.elements.text;
const OFFLINE = "We cannot reach the desk. Trying again…";
const POLL_MILLISECONDS = 2000;

let unconfirmed = null; // A message that may not have arrived. Sent again, it keeps its id, and so is answered once.
let refreshes = 0;
let isBehind = false;

const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
const scrollToEnd = () => (scroller.scrollTop = scroller.scrollHeight);
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

async function refresh() {
  const mine = ++refreshes;
  try {
    const response = await fetch(location.pathname);
    if (response.redirected) return location.assign("/sign-in");
    if (!response.ok) throw new Error(response.statusText);
    const page = await parse(response);
    if (mine === refreshes) copyFrom(page); // Otherwise a newer one is on its way.
    isBehind = false;
    if (problem.textContent === OFFLINE) problem.textContent = "";
  } catch {
    isBehind = true;
    problem.textContent ||= OFFLINE;
  }
}

function copyFrom(page) {
  const fresh = page.getElementById("lines");
  lines.dataset.state = fresh.dataset.state;
  for (const id of ["retry", "simulated"]) document.getElementById(id).hidden = page.getElementById(id).hidden;
  for (const id of ["lines", "chats"]) {
    if (update(document.getElementById(id), page.getElementById(id)) && id === "lines") scrollToEnd();
  }
  progress.textContent = fresh.dataset.state === "working" ? progress.textContent || "Working on it" : "";
}

// Leaves what is unchanged in place, so that focus stays and a screen reader reads only what is new.
function update(list, fresh) {
  const [old, wanted] = [[...list.children], [...fresh.children]];
  let same = 0;
  while (same < old.length && old[same].isEqualNode(wanted[same] ?? null)) same++;
  old.slice(same).forEach((child) => child.remove());
  list.append(...wanted.slice(same));
  return same < wanted.length;
}

// Each line of the response is what the desk is doing now. The response ends with the turn.
async function follow(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [text, chunk] = ["", null];
  while (!(chunk = await reader.read()).done) {
    text += chunk.value;
    progress.textContent = text.split("\n").slice(0, -1).findLast(Boolean) ?? progress.textContent;
  }
}

async function send(text) {
  const message = unconfirmed?.text === text ? unconfirmed : { text, message_id: newId() };
  const bubble = sending.appendChild(document.createElement("li"));
  bubble.className = "user";
  bubble.appendChild(document.createElement("p")).textContent = text;
  [box.value, problem.textContent, unconfirmed] = ["", "", null];
  scrollToEnd();
  const body = new URLSearchParams({ ...message, csrf: composer.elements.csrf.value });
  const response = await fetch(composer.action, { method: "POST", body }).catch(() => null);
  if (response?.ok) {
    const followed = follow(response).catch(() => {}); // The turn goes on without us, and polling finds its end.
    await refresh();
    bubble.remove();
    await followed;
    return refresh();
  }
  bubble.remove();
  [box.value, unconfirmed] = [[text, box.value].filter(Boolean).join("\n"), message];
  const words = response && (await parse(response)).querySelector("[role=alert]")?.textContent;
  problem.textContent = words || "Your message may not have arrived. Press Send to try again.";
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (box.value.trim()) send(box.value);
  box.focus();
});

box.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});

async function poll() {
  if (!document.hidden && (isBehind || ["working", "waiting"].includes(lines.dataset.state))) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

composer.querySelector("button").disabled = false;
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("resize", scrollToEnd); // As when a phone's keyboard opens.
scrollToEnd();
setTimeout(poll, POLL_MILLISECONDS);
// A turn may be under way, from before a reload or from another tab.
fetch(`${location.pathname}/progress`)
  .then((response) => response.ok && !response.redirected && follow(response))
  .then(refresh, refresh);
