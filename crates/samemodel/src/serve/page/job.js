// Follows the job that the address names, then shows its report.

import { call } from "/api.js";

const POLL_MILLISECONDS = 400;
const OPTIONS = ["rtol", "atol", "allow_cast", "allow_quantized", "weights_only", "ignore"];
const REMEDIES = { allow_cast: "Run again with casts allowed", allow_quantized: "Run again with quantisation allowed" };

const select = (selector) => document.querySelector(selector);
const page = location.pathname;
const api = `/api${page}`;

function showJob({ id, title, request }) {
  const spelled = (name) => `--${name.replace("_", "-")} ${request[name] === true ? "" : [request[name]].flat().join(" ")}`.trim();
  const options = OPTIONS.filter((name) => [request[name]].flat().some(Boolean)).map(spelled);
  select("h1").textContent = document.title = title;
  select("#options").textContent = options.join(", ");
  select("#edit").href = `/?edit=${id}`;
  select("#job").hidden = false;
}

function showWaiting({ state, ahead, done, total, step }) {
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
  if (step) select("#detail").textContent = `${step}.`;
  select("[role=alert]").textContent = "";
  select("main").hidden = false;
}

function showReport({ request, passes_with: remedy }) {
  // A frame that is in the page's markup gets its history back after Back, and may then stay blank.
  const frame = Object.assign(document.createElement("iframe"), { title: "Report", name: `report-${Math.random()}` });
  frame.sandbox = "allow-scripts";
  frame.src = select("#save").href = `${page}/report.html`;
  document.body.append(frame);
  select("#markdown").href = `${page}/report.md`;
  select("#json").href = `${api}/report`;
  select("main").hidden = true;
  select("#forms").hidden = false;

  const again = select("#again");
  again.hidden = !(remedy in REMEDIES);
  again.textContent = REMEDIES[remedy];
  addEventListener("pageshow", () => (again.disabled = false));
  again.onclick = async () => {
    again.disabled = true;
    try {
      location.assign(`/jobs/${(await call("POST", "/api/jobs", { ...request, [remedy]: true })).id}`);
    } catch (error) {
      again.disabled = false;
      select("#waiting").hidden = true;
      showFailure(error);
    }
  };
}

function showFailure(error) {
  select("[role=alert]").textContent = error.message;
  select("main").hidden = false;
}

async function follow() {
  try {
    const job = await call("GET", api);
    showJob(job);
    if (job.state === "finished") return showReport(job);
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

select("#copy").onclick = async ({ target: button }) => {
  try {
    await navigator.clipboard.writeText(await (await fetch(`${page}/report.md`)).text());
    button.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from a page that is served over plain HTTP to another machine.
    select("#markdown").click();
  }
};

follow();
