# What the suite tries that does not apply, by protocol version. An entry is a scenario, or one of
# its checks. The suite fails if anything else does, and if one of these passes.

- why: The server offers tools alone, and declares no resources, prompts or completions.
  both:
    - completion-complete
    - prompts-get-embedded-resource
    - prompts-get-simple
    - prompts-get-with-args
    - prompts-get-with-image
    - prompts-list
    - resources-list
    - resources-read-binary
    - resources-read-text
    - resources-templates-read
  "2025-11-25":
    - resources-subscribe
    - resources-unsubscribe
  "2026-07-28":
    - caching:sep-2549-prompts-list-caching-hints
    - caching:sep-2549-resources-list-caching-hints
    - caching:sep-2549-resources-templates-list-caching-hints
    - input-required-result-non-tool-request
    - sep-2164-resource-not-found

- why: It declares no logging. A run's steps are sent as progress.
  "2025-11-25":
    - logging-set-level
    - tools-call-with-logging

- why: An agent has its own model and files, so it never asks a host for sampling or roots.
  "2025-11-25":
    - tools-call-sampling
  "2026-07-28":
    - input-required-result-basic-list-roots
    - input-required-result-basic-sampling
    - input-required-result-capability-check
    - input-required-result-multiple-input-requests

- why: No call needs a capability. A host that has no forms waits for another operator.
  "2026-07-28":
    - server-stateless:sep-2575-missing-capability-http-400
    - server-stateless:sep-2575-server-rejects-undeclared-capability

- why: These need a tool with a given schema. Every agent takes the same arguments.
  both:
    - json-schema-2020-12
  "2026-07-28":
    - http-custom-header-server-validation

- why: These need a form with given fields, or the key `user_name`. Ours is an approval, by its id.
  "2025-11-25":
    - elicitation-sep1034-defaults
    - elicitation-sep1330-enums
  "2026-07-28":
    - input-required-result-basic-elicitation
    - input-required-result-ignore-extra-params

- why: It needs a tool that changes the list. The server's own tests start an agent to do that.
  "2026-07-28":
    - server-stateless:sep-2575-server-sends-tools-list-changed-on-subscription
