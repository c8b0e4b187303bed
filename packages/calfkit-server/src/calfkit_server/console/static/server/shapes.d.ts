/** The server's replies, as far as the console reads them. `/openapi.json` has them whole. */

export type Status = "running" | "waiting" | "completed" | "failed" | "cancelled";

export interface Login {
  id: string;
  operator: boolean;
}

export interface Agent {
  name: string;
  description: string | null;
}

export interface Usage {
  input_tokens: number | null;
  output_tokens: number | null;
  total_tokens: number | null;
  cost_usd: number | null;
}

export interface Fault {
  error_type: string;
  message: string;
  origin_node_id?: string | null;
  exception?: { type: string } | null;
  details?: object;
  causes?: Fault[];
}

export interface RunError {
  type: string;
  message: string;
  report?: Fault | null;
}

export interface RunFile {
  media_type: string;
  data: string | null;
  uri?: string | null;
}

export interface RunRow {
  id: string;
  agent: string;
  conversation: string | null;
  status: Status;
  started_at: string;
  ended_at: string | null;
  waiting_for: string[];
  error: RunError | null;
  usage: Usage;
  is_erased: boolean;
}

export interface RunState extends RunRow {
  correlation_id: string;
  text: string | null;
  files: RunFile[];
  approvals: Approval[];
}

export type RunEvent =
  | { type: "text"; text: string }
  | {
      type: "tool_call";
      agent: string;
      depth: number;
      call_id: string;
      name: string;
      args: unknown;
    }
  | {
      type: "tool_result";
      agent: string;
      depth: number;
      call_id: string;
      name: string;
      outcome: string;
      result: string | null;
    }
  | { type: "handoff"; agent: string; target: string }
  | { type: "retry"; attempt: number; delay: number; reason: string | null }
  | { type: "waiting"; approvals: Approval[] }
  | { type: "running" }
  | { type: "completed"; files: RunFile[]; usage: Usage }
  | { type: "failed"; status: "failed" | "cancelled"; error: RunError; usage: Usage };

export interface Message {
  role: "system" | "user" | "assistant" | "tool";
  text: string;
  author: string | null;
  files: string[];
  tool_calls: { id: string; name: string; args: unknown }[];
  tool_call_id: string | null;
  outcome: string | null;
}

export interface Approval {
  id: string;
  run: string;
  agent: string;
  tool: string;
  args: unknown;
  detail: Record<string, unknown>;
  is_editable: boolean;
  requested_at: string | null;
  expires_at: string | null;
}

export interface Inbox {
  approvals: Approval[];
  total: number;
}

export type Verdict = { decision: "allow"; args?: object } | { decision: "deny"; reason?: string };

export interface Settled {
  decision: "allow" | "deny";
  by: string | null;
  at: string | null;
  reason: string | null;
  is_edited: boolean;
}

export interface Figures {
  runs: number;
  completed: number;
  failed: number;
  cancelled: number;
  open: number;
  median_seconds: number | null;
  p95_seconds: number | null;
  input_tokens: number;
  output_tokens: number;
  total_tokens: number;
  unpriced_runs: number;
  cost_usd: number | null;
}

export interface Stats {
  since: string;
  until: string;
  bucket_seconds: number;
  total: Figures;
  buckets: (Figures & { start: string })[];
}

export interface Resumable {
  count: number;
  not_resumable: number;
  runs: object[];
}

export interface Resumed {
  resumed: string[];
  skipped: { id: string; reason: string }[];
}

export interface Span {
  id: string;
  kind:
    | "agent"
    | "turn"
    | "step"
    | "call"
    | "consult"
    | "handoff"
    | "approval"
    | "retry"
    | "queue"
    | "sleep"
    | "defer"
    | "fault"
    | "resume";
  name: string;
  start: number;
  seconds: number | null;
  outcome: string | null;
  attempts: number;
  usage: Usage | null;
  text: string | null;
  by: string | null;
  delay: number | null;
  has_content: boolean;
  spans: Span[];
}

export interface TimedRun extends Omit<RunRow, "id" | "is_erased"> {
  seconds: number;
  turns: number;
  can_resume: boolean;
  why_not_resumable: string | null;
  erased: boolean;
  spans: Span[];
}

export interface Timeline {
  runs: TimedRun[];
}

export interface RunContent {
  runs: { prompt: string | null; output: string | null; fault: Fault | null }[];
  unread: string[];
}

export interface StepContent {
  input: unknown;
  output: string | null;
  fault: Fault | null;
  unread: string[];
}

export interface MeshNode {
  id: string;
  name: string;
  kind: "agent" | "node" | "tool" | "toolbox" | "consumer" | "schedule";
  description: string | null;
  replicas: number;
  lag: number | null;
  tools: string[];
  schedule: {
    cron: string | null;
    timezone: string | null;
    every: number | null;
    next_tick: string | null;
  } | null;
}

export interface MeshEdge {
  source: string;
  target: string;
  kind: "call" | "consult" | "handoff" | "starts" | "feeds";
  calls: number;
}

export interface Mesh {
  namespace: string | null;
  nodes: MeshNode[];
  edges: MeshEdge[];
}

export interface LetterRow {
  id: number;
  time: string;
  node: string;
  replayable: boolean;
  key: string;
  error: RunError;
}

export interface Letter extends LetterRow {
  fault: Fault;
  origin: { topic: string; partition: number; offset: number } | null;
  value: string;
  value_bytes: number;
  truncated: boolean;
}
