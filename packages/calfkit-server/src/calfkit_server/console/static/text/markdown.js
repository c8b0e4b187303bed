/** Markdown, as elements. Its HTML stays text, and its images become links, so nothing is loaded. */

import { Lexer } from "marked";
import { h } from "preact";
import { useErrorBoundary, useMemo } from "preact/hooks";
import { html } from "../parts/html.js";
import { Code, Value } from "./code.js";
import { structureIn } from "./json.js";

/**
 * @typedef {import("../parts/html.js").Content} Content
 * @typedef {import("marked").Tokens.Table} Table
 * @typedef {import("marked").Tokens.List} List
 */

// The tokenizer takes more than linear time on some texts, and runs on the page's only thread.
const LONGEST = 60_000;
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const ENTITIES = new Map(Object.entries({ amp: "&", lt: "<", gt: ">", quot: '"', nbsp: "\xa0" }));

/** @param {{ text: string }} props */
function Markdown({ text }) {
  const [error] = useErrorBoundary();
  const content = useMemo(() => parsed(text), [text]);
  if (error || !content) return html`<${Code} text=${text} isProse />`;
  return html`<div class="markdown" dir="auto">${content}</div>`;
}

/** @param {string} text */
function parsed(text) {
  try {
    return text.length > LONGEST ? null : all(new Lexer({ gfm: true, breaks: true }).lex(text));
  } catch {
    return null; // Nested more deeply than the stack allows.
  }
}

/**
 * @param {import("marked").Token[]} tokens
 * @returns {Content[]}
 */
function all(tokens) {
  return tokens.map((token) => one(/** @type {import("marked").MarkedToken} */ (token)));
}

/**
 * @param {import("marked").MarkedToken} token
 * @returns {Content}
 */
function one(token) {
  switch (token.type) {
    case "space":
    case "def":
      return null;
    case "text":
      return token.tokens ? all(token.tokens) : unescaped(token.text);
    case "escape":
      return token.text;
    case "paragraph":
      return h("p", null, all(token.tokens));
    case "heading":
      // The page's own headings come first.
      return h(`h${Math.min(token.depth + 2, 6)}`, null, all(token.tokens));
    case "blockquote":
    case "del":
    case "em":
    case "strong":
      return h(token.type, null, all(token.tokens));
    case "br":
    case "hr":
      return h(token.type, null);
    case "codespan":
      return h("code", null, token.text);
    case "code":
      return h(Code, { text: token.text, isJson: token.lang === "json" });
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "link":
      return linked(token.href, all(token.tokens));
    case "image":
      return linked(token.href, `Image: ${token.text || token.href}`);
    case "list":
      return list(token);
    case "table":
      return table(token);
    case "html":
      return token.block ? html`<p class="words">${token.raw.trimEnd()}</p>` : token.raw;
    default:
      return token.raw;
  }
}

/**
 * @param {string} target
 * @param {Content} content
 */
export function linked(target, content) {
  if (!SAFE_LINK.test(target)) return content;
  const href = unescaped(target);
  return html`<a href=${href} title=${href} target="_blank" rel="noopener noreferrer">${content}</a>`;
}

/** @param {List} token */
function list({ ordered, start, items }) {
  const entries = items.map((item) => h("li", null, all(item.tokens)));
  return ordered ? html`<ol start=${start}>${entries}</ol>` : html`<ul>${entries}</ul>`;
}

/** @param {Table} token */
function table({ header, rows }) {
  /** @param {Table["header"]} cells */
  const row = (cells) =>
    html`<tr>
      ${cells.map((cell) =>
        h(cell.header ? "th" : "td", { style: { textAlign: cell.align } }, all(cell.tokens)),
      )}
    </tr>`;
  return html`<div class="scrolls" tabindex="0">
    <table><thead>${row(header)}</thead><tbody>${rows.map(row)}</tbody></table>
  </div>`;
}

/** @param {string} text */
function unescaped(text) {
  return text.replace(/&(\w+);/g, (found, name) => ENTITIES.get(name) ?? found);
}

/** @param {{ text: string }} props What an agent said: Markdown, or a typed output's JSON. */
export function Said({ text }) {
  return structureIn(text) ? html`<${Value} value=${text} />` : html`<${Markdown} text=${text} />`;
}
