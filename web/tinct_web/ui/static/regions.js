// What the regions of a page do in the browser. It passes events on; page.py decides what they mean.
const PAGE = location.pathname + (new URLSearchParams(location.search).get("id") ?? "");
const DRAFT = `tinct-draft ${PAGE}`;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
let isLeaving = false;

function context() {
  const versions = all("[data-version]").map((each) => each.dataset.version);
  return JSON.stringify({
    query: location.search.slice(1),
    versions,
    draft: JSON.parse(sessionStorage[DRAFT] ?? "{}"),
  });
}

function keepDraft(draft) {
  if (!isLeaving) sessionStorage[DRAFT] = JSON.stringify(draft);
}

function problemIn(answer, otherwise = "the server did not take it") {
  const detail = answer?.detail ?? otherwise;
  return Array.isArray(detail)
    ? detail
        .slice(0, 8)
        .map((each) => each.message)
        .join("\n")
    : detail;
}

function redrawn(element, trigger) {
  restoreEdits(element);
  planRedrawn(element, trigger);
  if (element.querySelector("[data-nonce]")) noticed(element.querySelector("[data-nonce]"));
  if (element.querySelector("[data-forget-query]"))
    history.replaceState(null, "", withQuery({ clone: "", dataset: "" }));
  const next = element.querySelector("[data-go]");
  if (next) {
    isLeaving = true;
    if ("forgetDraft" in next.dataset) delete sessionStorage[DRAFT];
    location.assign(next.href);
  }
  const title = element.querySelector("h1");
  if (title) document.title = `${title.querySelector("input")?.value ?? title.textContent.trim()} · Tinct`;
}

function noticed(notice) {
  for (const button of all("[data-idle]")) {
    Object.assign(button, { disabled: false, textContent: button.dataset.idle });
    delete button.dataset.idle;
  }
  notice.getAnimations().forEach((animation) => animation.cancel());
  if (!notice.matches(".error")) {
    const delay = 1500 + 60 * notice.textContent.length;
    notice.animate({ opacity: 0, visibility: "hidden" }, { delay, duration: 300, fill: "forwards" });
  }
}

function withQuery(changes) {
  const url = new URL(location);
  for (const [key, value] of Object.entries(changes))
    value ? url.searchParams.set(key, value) : url.searchParams.delete(key);
  return url;
}

function attach(element, trigger, watch) {
  const on = (type, selector, handle) =>
    element.addEventListener(type, (event) => {
      const target = event.target.closest(selector);
      if (target) handle(target, event);
    });
  const go = (url) => {
    history.replaceState(null, "", url);
    trigger("submit", {});
  };

  on("click", "button[data-action]", (button) => {
    if (button.dataset.confirm && !confirm(button.dataset.confirm)) return;
    if (button.dataset.action === "delete") ticked.delete(button.dataset.id);
    trigger("submit", { ...button.dataset });
    if (button.dataset.busy) {
      button.dataset.idle = button.textContent;
      Object.assign(button, { disabled: true, textContent: button.dataset.busy });
    }
  });
  on("submit", "form[data-action]", (form, event) => {
    event.preventDefault();
    trigger("submit", { ...form.dataset, ...Object.fromEntries(new FormData(form)) });
  });
  on("click", "a[data-stay]", (link, event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(location.pathname + link.getAttribute("href"));
    if (link.dataset.stay === "top") element.scrollIntoView();
  });
  on("click", ".notice", (notice) => (notice.hidden = true));
  on("input", "[data-query]", (field) => {
    clearTimeout(field.timer);
    field.timer = setTimeout(() => go(withQuery({ [field.dataset.query]: field.value, page: "" })), 250);
  });
  on("click", "[data-compare]", () =>
    location.assign(`/compare?${new URLSearchParams([...ticked].map((id) => ["id", id]))}`),
  );

  attachEdits(element, on, trigger);
  attachUploads(on, trigger);
  if (element.closest("#plan")) plan.ask = () => trigger("submit", {});
  watch("value", () => redrawn(element, trigger));
}

// Back must not show a page as it was left.
addEventListener("pageshow", (event) => event.persisted && location.reload());
// The second click of a double one would land on whatever has moved under the pointer.
addEventListener(
  "click",
  (event) => event.detail > 1 && event.target.closest(".tinct button") && event.stopPropagation(),
  true,
);
