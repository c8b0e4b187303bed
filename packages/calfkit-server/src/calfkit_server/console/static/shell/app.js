/** Finds out who is signed in, and shows the view that the address names. */

import { useErrorBoundary, useLayoutEffect, useRef } from "preact/hooks";
import { address, go, link } from "../parts/address.js";
import { useCell } from "../parts/cell.js";
import { html } from "../parts/html.js";
import { Icon } from "../parts/icon.js";
import { Notices } from "../parts/notices.js";
import { Page } from "../parts/page.js";
import { Empty, whenLoaded } from "../parts/states.js";
import * as api from "../server/api.js";
import { useLive } from "../server/live.js";
import { outage } from "../server/outages.js";
import { rejections } from "../server/request.js";
import { token } from "../server/token.js";
import { Sidebar } from "./sidebar.js";
import { SignIn } from "./sign-in.js";
import { viewsFor } from "./views.js";

const OUTAGES = {
  server: "The server cannot be reached.",
  broker: "The server cannot reach its broker.",
};

export function App() {
  const bearer = useCell(token);
  const login = useLive(api.login, [bearer]);
  useLayoutEffect(() => rejections.subscribe(login.reload), []);
  if (login.error?.status === 401) {
    return html`<main class="alone"><${SignIn} isRefused=${bearer !== null} onGiven=${login.reload} /></main>`;
  }
  const known = login.isStale ? undefined : login.data;
  if (known) return html`<${Console} key=${known.id} login=${known} />`;
  const waiting = whenLoaded({ ...login, data: undefined }, "the console", () => null);
  return html`<main class="alone">${waiting}</main>`;
}

/** @param {{ login: import("../server/shapes.js").Login }} props */
function Console({ login }) {
  const { path, query } = useCell(address);
  const [name, ...rest] = path;
  const views = viewsFor(login);
  const view = views.find((view) => view.path === name);
  const main = useRef(/** @type {HTMLElement | null} */ (null));
  const approvals = useLive(
    async (signal) => (login.operator ? api.approvals(signal) : null),
    [],
    2000,
  );
  const item = rest.length > 0 && view?.item;
  const place = JSON.stringify(item ? path : name);

  useLayoutEffect(() => {
    if (!name) go(link([login.operator ? "mesh" : "chat"]), { replace: true });
  });
  useLayoutEffect(() => {
    main.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [place]);

  const shown = item || view?.main || Unknown;
  return html`<div class="console">
    <button class="button skip" onClick=${() => main.current?.focus()}>Skip to the content</button>
    <${Sidebar} login=${login} views=${views} current=${view} waiting=${approvals.data?.total ?? 0} />
    <main ref=${main} tabindex="-1">
      <${OutageBanner} />
      <${Contained} key=${place}>
        ${name && html`<${shown} path=${rest} query=${query} login=${login} approvals=${approvals} />`}
      <//>
      <${Notices} />
    </main>
  </div>`;
}

function OutageBanner() {
  const away = useCell(outage);
  return (
    away &&
    html`<p class="outage waiting" role="alert">
      <${Icon} name="running" />
      <span><strong>${OUTAGES[away]}</strong> What you see may be out of date. Trying again.</span>
    </p>`
  );
}

/** @param {{ children: import("../parts/html.js").Content }} props */
function Contained({ children }) {
  const [error] = useErrorBoundary((error) => reportError(error));
  if (!error) return children;
  return html`<${Empty} icon="alert" title="This view cannot be drawn"><p>${String(error)}</p><//>`;
}

function Unknown() {
  return html`<${Page} title="Not found">
    <${Empty} icon="search" title="There is no such page">
      <p>The address may be mistyped, or the page may be for operators only.</p>
      <a class="button" href="#/">Go to the start</a>
    <//>
  <//>`;
}
