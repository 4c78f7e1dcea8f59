const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 5000;
const STALE_STATUS_MS = 15000;
const MIN_TREND_SECONDS = 120;
const CHANGE_WINDOW_SECONDS = 300;

const getElement = (id) => document.getElementById(id);
let token = sessionStorage.getItem("token");
let lastStatus = null;
let lastChangeTime = 0;

function createListItem(text, className = "") {
  return Object.assign(document.createElement("li"), { textContent: text, className });
}

function formatCount(count) {
  return count === null ? "–" : Math.round(count).toLocaleString();
}

// An outage is drawn as a gap, so that it cannot be read as a steady count.
function buildTrendPath(points, now, maxGapSeconds) {
  const spanSeconds = Math.max(MIN_TREND_SECONDS, now - points[0][0]);
  const maxCount = Math.max(1, ...points.map(([, count]) => count));
  return points
    .map(([time, count], index) => {
      const position = `${300 * (1 - (now - time) / spanSeconds)} ${50 - (48 * count) / maxCount}`;
      return index && time - points[index - 1][0] <= maxGapSeconds ? `L${position}` : `M${position}h0`;
    })
    .join("");
}

function describeTrend(camera, now) {
  const [time, count] = camera.trend.find(([time]) => now - time <= CHANGE_WINDOW_SECONDS) ?? [];
  if (camera.count === null || time === undefined || now - time < 30) return "";
  const change = Math.round(camera.count - count);
  const period = `in ${Math.max(1, Math.round((now - time) / 60))} min`;
  return change ? `${change > 0 ? "▲" : "▼"} ${Math.abs(change)} ${period}` : `No change ${period}`;
}

function createCard(name, count, state, isRaised) {
  const card = getElement("card").content.firstElementChild.cloneNode(true);
  const isHealthy = state === "ok" || state === "group";
  card.querySelector("h2").textContent = name;
  card.querySelector(".count").textContent = formatCount(count);
  card.querySelector(".state").textContent = isRaised ? (isHealthy ? "alert" : `alert, ${state}`) : state;
  card.className = isRaised ? "raised" : isHealthy ? "" : "unhealthy";
  return card;
}

function createCameraCard(name, camera, status, isRaised) {
  const card = createCard(name, camera.count, camera.state, isRaised);
  const now = Date.parse(status.time) / 1000;
  if (camera.trend.length) {
    const maxGapSeconds = 20 + 2 * Math.max(status.interval_seconds, camera.interval_seconds ?? 0);
    card.querySelector("path").setAttribute("d", buildTrendPath(camera.trend, now, maxGapSeconds));
    const peak = Math.max(...camera.trend.map(([, count]) => count));
    card.querySelector("svg").setAttribute("aria-label", `Recent counts, with a peak of ${formatCount(peak)}`);
  }
  card.querySelector(".trend").textContent = describeTrend(camera, now);
  const details = [
    ...Object.entries(camera.zones).map(
      ([zone, { count, per_m2 }]) =>
        `${zone}: ${formatCount(count)}${per_m2 === null ? "" : ` (${per_m2.toFixed(2)} per m²)`}`,
    ),
    ...Object.entries(camera.crossings).map(([line, counts]) => `${line}: ${counts.in} in, ${counts.out} out`),
    ...(camera.detail ? [camera.detail] : []),
  ];
  card.querySelector(".details").append(...details.map((text) => createListItem(text)));
  return card;
}

function renderCards(status) {
  const raisedAlerts = status.alerts.filter((alert) => alert.raised_at);
  const isRaised = (key, name) => raisedAlerts.some((alert) => alert[key] === name);
  const cards = [
    ...Object.entries(status.groups).map(([name, count]) =>
      createCard(name, count, count === null ? "incomplete" : "group", isRaised("group", name)),
    ),
    ...Object.entries(status.cameras).map(([name, camera]) =>
      createCameraCard(name, camera, status, isRaised("camera", name)),
    ),
  ];
  const query = getElement("filter").value.toLowerCase();
  const getRank = (card) => ["raised", "unhealthy", ""].indexOf(card.className);
  const matches = cards.filter((card) => card.querySelector("h2").textContent.toLowerCase().includes(query));
  getElement("cards").replaceChildren(...matches.sort((a, b) => getRank(a) - getRank(b)));
  const states = Object.values(status.cameras).map((camera) => camera.state);
  const okCount = states.filter((state) => state === "ok").length;
  getElement("summary").textContent = `${okCount} of ${states.length} ok, counted every ${status.interval_seconds} s`;
  document.title = `${raisedAlerts.length ? `(${raisedAlerts.length}) ` : ""}Live cameras`;
}

function renderBanners(status, error) {
  const banners = [
    ...(error ? [createListItem(error)] : []),
    ...(status?.alerts ?? [])
      .filter((alert) => alert.raised_at)
      .map((alert) => createListItem(`${new Date(alert.raised_at).toLocaleString()}: ${alert.text}`, "raised")),
    ...(status?.warnings ?? []).map((warning) => createListItem(warning)),
  ];
  // A screen reader announces each replacement of a live region.
  if (banners.map((banner) => banner.textContent).join("") !== getElement("banners").textContent) {
    getElement("banners").replaceChildren(...banners);
  }
}

async function fetchStatus() {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch("status", { headers, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  getElement("login").hidden = response.status !== 401;
  if (response.status === 401) return null;
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

async function pollStatus() {
  let error = null;
  try {
    const status = await fetchStatus();
    if (status) {
      if (status.time !== lastStatus?.time) lastChangeTime = Date.now();
      lastStatus = status;
      renderCards(status);
      if (Date.now() - lastChangeTime > STALE_STATUS_MS) error = "headcount watch has stalled. These counts are old.";
    } else {
      error = token ? "The token is wrong." : "Enter the server's token.";
    }
  } catch {
    error = "No connection to headcount watch. These counts are old.";
  }
  getElement("cards").classList.toggle("stale", error !== null);
  renderBanners(lastStatus, error);
  setTimeout(pollStatus, POLL_INTERVAL_MS);
}

getElement("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = getElement("token").value.replace(/[^!-~]/g, ""); // fetch throws on a header that is not ASCII.
  sessionStorage.setItem("token", token);
});
getElement("filter").addEventListener("input", () => lastStatus && renderCards(lastStatus));
pollStatus();
