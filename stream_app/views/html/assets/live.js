// Fetches the page again and changes only what differs, so that the reader's place is kept.
(() => {
  const INTERVAL_MS = 5000;
  const TIMEOUT_MS = 15000;
  // A page that is slow to make is fetched less often, so that it takes little of a worker's time.
  const REST_FOR_EACH_MS_TAKEN = 10;
  const main = document.querySelector("main");
  const notice = document.getElementById("stale");
  let updatedAt = new Date();

  const policyOf = (page) => page.querySelector("meta[http-equiv=Content-Security-Policy]").content;

  async function fetchPage() {
    // Built from its parts, since fetch refuses an address that holds a password.
    const address = location.origin + location.pathname + (main.dataset.source || location.search);
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
    if (!response) throw new Error("the worker does not answer");
    if (response.status === 401) throw new Error("the worker refuses the password");
    if (response.status === 503) throw new Error("the worker is not ready");
    if (!response.ok) throw new Error(`the worker answers with status ${response.status}`);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.querySelector("main[data-source]")) throw new Error("something else answers for the worker");
    return page;
  }

  // A selection collapses when the text under it is replaced.
  function keepingSelection(change) {
    const selection = getSelection();
    const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
    change();
    if (isCollapsed || !anchorNode.isConnected || !focusNode.isConnected) return;
    const within = (node, offset) => Math.min(offset, node.length ?? node.childNodes.length);
    selection.setBaseAndExtent(anchorNode, within(anchorNode, anchorOffset), focusNode, within(focusNode, focusOffset));
  }

  function show(page) {
    // The policy names the style sheet and this script by their hashes, so it differs after an upgrade.
    if (policyOf(page) !== policyOf(document)) return location.reload();
    document.title = page.title;
    const callbacks = { beforeAttributeUpdated: (name) => name !== "open" };
    keepingSelection(() => Idiomorph.morph(main, page.querySelector("main"), { callbacks }));
  }

  async function update() {
    const started = performance.now();
    let restMs = INTERVAL_MS;
    try {
      if (document.hidden) return;
      show(await fetchPage());
      restMs = Math.max(restMs, REST_FOR_EACH_MS_TAKEN * Math.min(performance.now() - started, TIMEOUT_MS));
      updatedAt = new Date();
      notice.textContent = "";
    } catch (error) {
      const since = updatedAt.toISOString().slice(0, 19).replace("T", " ");
      notice.textContent = `Not updated since ${since} UTC: ${error.message}. Still trying.`;
    } finally {
      setTimeout(update, restMs);
    }
  }

  setTimeout(update, INTERVAL_MS);
})();
