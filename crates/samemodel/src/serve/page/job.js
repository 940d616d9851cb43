// Follows the job that the address names, then shows its report.

import { call } from "/api.js";

const POLL_MILLISECONDS = 400;

const select = (selector) => document.querySelector(selector);
const page = location.pathname;
const api = `/api${page}`;

function showWaiting({ state, ahead, done, total }) {
  const heading = state === "queued" ? "Waiting in the queue" : total > 0 ? "Comparing the weights" : "Reading the headers";
  const megabytes = (bytes) => (bytes / 1e6).toLocaleString("en", { maximumFractionDigits: total < 1e8 ? 1 : 0 });
  // A screen reader announces every write to the heading.
  if (select("h2").textContent !== heading) select("h2").textContent = heading;
  if (total > 0) {
    select("progress").value = done / total;
    select("#detail").textContent = `${megabytes(done)} of ${megabytes(total)} MB`;
  } else {
    select("#detail").textContent = ahead > 0 ? `${ahead} ${ahead === 1 ? "job is" : "jobs are"} ahead of this one.` : "";
  }
  select("[role=alert]").textContent = "";
  select("main").hidden = false;
}

function showReport() {
  select("iframe").src = select("#save").href = `${page}/report.html`;
  select("#markdown").href = `${page}/report.md`;
  select("#json").href = `${api}/report`;
  select("main").hidden = true;
  select("iframe").hidden = select("#forms").hidden = false;
}

function showFailure(error) {
  select("[role=alert]").textContent = error.message;
  select("main").hidden = false;
}

async function follow() {
  try {
    const job = await call("GET", api);
    if (job.state === "finished") return showReport();
    showWaiting(job);
  } catch (error) {
    showFailure(error);
    if (error.status === 404) {
      select("#waiting").hidden = select("main > p").hidden = true;
      return;
    }
  }
  setTimeout(follow, POLL_MILLISECONDS);
}

select("#cancel").onclick = async ({ target: button }) => {
  button.disabled = true;
  try {
    await call("DELETE", api);
    button.textContent = "Cancelling…";
  } catch (error) {
    button.disabled = false;
    showFailure(error);
  }
};

follow();
