// What the regions of a page do in the browser. It only passes events on; page.py decides what they mean.
window.tinct = (() => {
  const DRAFT = "tinct-draft";
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  // What is typed but not yet saved, and what is ticked, by `data-key`. Gradio redraws elements in place by their
  // position, so without this a text could end up under another picture.
  const typed = new Map();
  const ticked = new Set();
  let focusedKey = null;
  let isLeaving = false;

  function context() {
    const versions = all("[data-version]").map((each) => each.dataset.version);
    return JSON.stringify({ query: location.search.slice(1), versions, draft: JSON.parse(sessionStorage[DRAFT] ?? "{}") });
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

  function keepDraft(names, values, ofTheJob) {
    const draft = Object.fromEntries(names.map((name, at) => [name, values[at]]));
    if (!isLeaving) sessionStorage[DRAFT] = JSON.stringify(draft);
    plan.wanted = JSON.stringify(ofTheJob.map((name) => draft[name] || ""));
    clearTimeout(plan.pause);
    plan.pause = setTimeout(checkPlan, 350);
  }

  function redrawn(element) {
    for (const field of all("[data-key]", element)) {
      const key = field.dataset.key;
      if (field.type === "checkbox") field.checked = ticked.has(key);
      else {
        if (typed.get(key)?.trim() === field.defaultValue && key !== focusedKey) typed.delete(key);
        const text = typed.get(key) ?? field.defaultValue;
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
    if (element.querySelector("[data-checked]")) planChecked();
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
      const detail = request.response?.detail;
      const plain = request.status === 413 ? "That is more than the server takes in one upload." : "The upload broke off. Try again.";
      problem.textContent = Array.isArray(detail) ? detail.slice(0, 8).map((each) => each.message).join("\n") : (detail ?? plain);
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
      if (field.type !== "checkbox") return typed.set(field.dataset.key, field.value);
      field.checked ? ticked.add(field.dataset.key) : ticked.delete(field.dataset.key);
      redrawn(element);
    });
    on("focusout", "[data-key][data-action]", (field) => {
      if (field.dataset.key !== focusedKey) return; // It was redrawn as another.
      focusedKey = null;
      if (typed.has(field.dataset.key)) {
        typed.set(field.dataset.key, field.value.normalize().replace(/\s+/g, " ")); // As the server will have it.
        trigger("submit", { ...field.dataset, value: field.value });
      }
    });
    on("keydown", "[data-key][data-action]", (field, event) => {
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
    watch("value", () => redrawn(element));
  }

  // A caption in the making is saved on leaving its box, which a reload or a closed tab does not do.
  addEventListener("beforeunload", (event) => {
    if (all("[data-key][data-action]").some((field) => field.value.trim() !== field.defaultValue)) event.preventDefault();
  });

  return { attach, context, keepDraft };
})();
