// What the regions of a page do in the browser. It only passes events on; page.py decides what they mean.
window.tinct = (() => {
  const PAGE = location.pathname + (new URLSearchParams(location.search).get("id") ?? "");
  const [DRAFT, UNSAVED] = [`tinct-draft ${PAGE}`, `tinct-unsaved ${PAGE}`];
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  // What is typed but not yet saved, and what is ticked, by `data-key`. Gradio redraws elements in place by their
  // position, so without this a text could end up under another picture. It also reloads the page after an outage.
  const typed = new Map(JSON.parse(sessionStorage[UNSAVED] ?? "[]"));
  const ticked = new Set();
  let focusedKey = null;
  let isLeaving = false;
  let tell = null;

  function context() {
    const versions = all("[data-version]").map((each) => each.dataset.version);
    return JSON.stringify({ query: location.search.slice(1), versions, draft: JSON.parse(sessionStorage[DRAFT] ?? "{}") });
  }

  function keepDraft(draft) {
    if (!isLeaving) sessionStorage[DRAFT] = JSON.stringify(draft);
  }

  function setTyped(key, edit) {
    edit ? typed.set(key, edit) : typed.delete(key);
    sessionStorage[UNSAVED] = JSON.stringify([...typed].filter(([, each]) => each.url));
  }

  // Over REST, whose answer says for certain that this very text has arrived.
  async function save(key) {
    const edit = typed.get(key);
    if (!edit?.url) return;
    const request = { method: "PATCH", keepalive: true, headers: { "Content-Type": "application/json" } };
    const response = await fetch(edit.url, { ...request, body: JSON.stringify({ [edit.field]: edit.text }) }).catch(() => null);
    if (!response || response.status > 500) return setTimeout(() => key === focusedKey || save(key), 3000);
    if (!response.ok) {
      if (response.status !== 401 && typed.get(key) === edit) setTyped(key, { text: edit.text }); // Shown, not retried.
      return tell({ problem: `Not saved: ${problemIn(await response.json().catch(() => null))}` });
    }
    for (const field of all("[data-key]")) if (field.dataset.key === key) field.defaultValue = edit.text;
    if (typed.get(key) === edit) setTyped(key, null);
    tell({});
  }

  function problemIn(answer, otherwise = "the server did not take it") {
    const detail = answer?.detail ?? otherwise;
    return Array.isArray(detail) ? detail.slice(0, 8).map((each) => each.message).join("\n") : detail;
  }

  // The plan is checked anew after a pause in typing, one request at a time so that no answer overtakes another.
  // Gradio's own `always_last` drops edits that are made while a request is under way.
  const plan = { ask() {}, shown: null, wanted: null, isAsking: false, timer: null };

  function checkPlan() {
    if (plan.isAsking || plan.shown === plan.wanted) return;
    Object.assign(plan, { shown: plan.wanted, isAsking: true });
    document.querySelector("#plan").classList.add("checking");
    plan.timer = setTimeout(planChecked, 60_000); // The request may fail.
    plan.ask();
  }

  function planChecked() {
    clearTimeout(plan.timer);
    plan.isAsking = false;
    document.querySelector("#plan").classList.remove("checking");
    checkPlan();
  }

  function checkPlanSoon() {
    clearTimeout(plan.pause);
    plan.pause = setTimeout(checkPlan, 350);
  }

  function editedJob(names, values) {
    const draft = Object.fromEntries(names.map((name, at) => [name, values[at] ?? ""]));
    const { toml, "toml as written": written, pasted, ...job } = draft;
    keepDraft(draft);
    plan.wanted = JSON.stringify([job, isEdited(toml, written)]);
    checkPlanSoon();
  }

  const isEdited = (toml, written) => ![written.trim(), ""].includes(toml.trim());

  function freshFile(toml, written) {
    const fresh = document.querySelector("[data-toml]")?.dataset.toml;
    return fresh && !isEdited(toml ?? "", written ?? "") ? [fresh, fresh] : [toml, written];
  }

  function redrawn(element, trigger) {
    for (const field of all("[data-key]", element)) {
      const key = field.dataset.key;
      if (field.type === "checkbox") field.checked = ticked.has(key);
      else {
        const text = typed.get(key)?.text ?? field.defaultValue;
        if (field.value !== text) field.value = text;
      }
    }
    const focused = document.activeElement;
    if (element.contains(focused) && focused.dataset.key && focused.dataset.key !== focusedKey) {
      const moved = all("[data-key]", element).find((each) => each.dataset.key === focusedKey);
      moved ? moved.focus() : focused.blur();
    }
    for (const button of all("[data-compare]")) button.disabled = ticked.size < 2;
    if (element.querySelector("[data-nonce]")) noticed(element.querySelector("[data-nonce]"));
    if (element.querySelector("[data-checked]")) (planChecked(), trigger("select", {}));
    if (element.querySelector("[data-unchecked]")) ((plan.shown = undefined), checkPlanSoon());
    if (element.querySelector("[data-forget-query]")) history.replaceState(null, "", withQuery({ clone: "", dataset: "" }));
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
    for (const [key, value] of Object.entries(changes)) value ? url.searchParams.set(key, value) : url.searchParams.delete(key);
    return url;
  }

  async function* filesIn(entry) {
    if (entry.isFile) return yield [entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))];
    const reader = entry.createReader();
    for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
      for (const each of batch) yield* filesIn(each);
    }
  }

  // Through the REST route, since Gradio's own upload drops the folders, whose names may hold repeats and captions.
  function upload(zone, files, trigger) {
    if (!files.length) return;
    const [progress, problem] = [zone.querySelector("progress"), zone.querySelector(".problem")];
    const [form, request] = [new FormData(), new XMLHttpRequest()];
    const first = files[0][0];
    const folder = files.every(([name]) => name.startsWith(`${first.split("/")[0]}/`)) && first.split("/")[0];
    const today = `Upload of ${new Date().toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" })}`;
    form.append("name", [...(folder || (files.length > 1 ? today : first.replace(/\.\w+$/, "")))].slice(0, 200).join(""));
    for (const [name, file] of files) form.append("files", file, name);
    [progress.hidden, problem.hidden] = [false, true];
    request.upload.onprogress = (sent) =>
      sent.loaded < sent.total ? (progress.value = sent.loaded / sent.total) : progress.removeAttribute("value");
    request.onloadend = () => {
      progress.hidden = true;
      if (request.status >= 200 && request.status < 300) {
        return trigger(zone.closest(".region") ? "submit" : "upload", { action: "uploaded", ...request.response });
      }
      const plain = request.status === 413 ? "That is more than the server takes in one upload." : "The upload broke off. Try again.";
      problem.textContent = problemIn(request.response, plain);
      problem.hidden = false;
    };
    request.open("POST", zone.dataset.upload);
    request.responseType = "json";
    request.send(form);
  }

  const base64 = (file) =>
    new Promise((done) => {
      const reader = new FileReader();
      reader.onload = () => done([file.name, reader.result.split(",")[1] ?? ""]);
      reader.readAsDataURL(file.slice(0, 2 ** 20 + 1)); // Enough for the server to refuse it as too large.
    });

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

    on("focusin", "[data-key]", (field) => (focusedKey = field.dataset.key));
    on("input", "[data-key]", (field) => {
      const edit = { text: field.value, url: field.dataset.save, field: field.dataset.field };
      if (field.type !== "checkbox") return setTyped(field.dataset.key, edit);
      field.checked ? ticked.add(field.dataset.key) : ticked.delete(field.dataset.key);
      redrawn(element, trigger);
    });
    on("focusout", "[data-save]", (field) => {
      if (field.dataset.key !== focusedKey) return; // It was redrawn as another.
      focusedKey = null;
      field.value === field.defaultValue ? setTyped(field.dataset.key, null) : save(field.dataset.key);
    });
    on("keydown", "[data-save]", (field, event) => {
      if (event.key === "Enter" && !event.isComposing) (event.preventDefault(), field.blur());
    });
    on("input", "[data-query]", (field) => {
      clearTimeout(field.timer);
      field.timer = setTimeout(() => go(withQuery({ [field.dataset.query]: field.value, page: "" })), 250);
    });
    on("click", "[data-compare]", () => location.assign(`/compare?${new URLSearchParams([...ticked].map((id) => ["id", id]))}`));

    on("click", "[data-choose]", (button) => {
      const input = button.closest(".dropzone").querySelector("input");
      input.webkitdirectory = button.dataset.choose === "folder";
      input.click();
    });
    on("change", ".dropzone input", (input) => {
      upload(input.closest(".dropzone"), [...input.files].map((file) => [file.webkitRelativePath || file.name, file]), trigger);
      input.value = "";
    });
    on("dragover", ".dropzone", (zone, event) => (event.preventDefault(), zone.classList.add("over")));
    on("dragleave", ".dropzone", (zone) => zone.classList.remove("over"));
    on("drop", ".dropzone", async (zone, event) => {
      event.preventDefault();
      zone.classList.remove("over");
      const dropped = [...event.dataTransfer.items].map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
      const files = [];
      for (const [entry, file] of dropped) {
        if (entry) for await (const each of filesIn(entry)) files.push(each);
        else if (file) files.push([file.name, file]);
      }
      upload(zone, files, trigger);
    });
    on("change", "[data-settings]", async (input) => {
      trigger("upload", { files: await Promise.all([...input.files].slice(0, 8).map(base64)) });
      input.value = "";
    });
    if (element.closest("#plan")) plan.ask = () => trigger("submit", {});
    if (element.closest("#notice")) {
      tell = (news) => trigger("submit", { action: "tell", ...news });
      [...typed.keys()].forEach(save);
    }
    watch("value", () => redrawn(element, trigger));
  }

  addEventListener("pagehide", () => [...typed.keys()].forEach(save));
  // Back must not show a page as it was left.
  addEventListener("pageshow", (event) => event.persisted && location.reload());
  // The second click of a double one would land on whatever has moved under the pointer.
  addEventListener("click", (event) => event.detail > 1 && event.target.closest(".tinct button") && event.stopPropagation(), true);

  return { attach, context, editedJob, freshFile, keepDraft };
})();
