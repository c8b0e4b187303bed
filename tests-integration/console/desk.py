"""A support desk with something for every view of the console."""

import asyncio
import base64
from contextlib import asynccontextmanager

from calfkit import (
    Agent,
    Client,
    Handoff,
    Interactive,
    Messaging,
    Pricing,
    ProvisioningConfig,
    Retry,
    Schedule,
    ToolAllowlist,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.models import FilePart
from calfkit.testing import ScriptedModel, tool_call

PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
HOSTILE = (
    "<img src=x onerror=document.title='hacked'><script>document.title='hacked'</script>"
    '"><b id=injected>&amp;</b>'
)
PRICING = Pricing(input_per_million=3, output_per_million=15)
SETTLED = """Order **A-1042** was charged twice, and I have put that right.

| Charge | Amount | Now |
|---|--:|---|
| 12 March | €49.00 | Kept |
| 12 March | €49.00 | Refunded |

- The money is back within **3 working days**.
- Your reference is `R-20931`."""


class _Narrator(ScriptedModel):
    """It stops streaming at an ellipsis, until it is released."""

    def __init__(self, script, release):
        super().__init__(script)
        self._release = release

    async def _stream(self, messages, info):
        async for piece in super()._stream(messages, info):
            yield piece
            if piece == "… ":
                await self._release.wait()


class Desk:
    """The first word of a prompt to `support` picks one of `_scripts`. Any other is repeated.

    `pace` stretches each step to about the time that it would really take.
    """

    def __init__(self, pace=0.0):
        self.pace = pace
        self.refunds, self.archived = [], []
        self.is_carrier_up = False
        self.release = asyncio.Event()
        self._busy_for = set()

    @asynccontextmanager
    async def serving(self, address):
        # Tansu spends CPU on each partition that is read, even if it is idle.
        client = Client.connect(address, provisioning=ProvisioningConfig(num_partitions=1))
        async with client, Worker(client, self._nodes()):
            self.client = client
            yield self

    async def start(self, prompt, id, agent="support"):
        return await self.client.agent(agent).start(prompt, correlation_id=id)

    async def _take(self, seconds):
        await asyncio.sleep(seconds * self.pace)

    def _tools(self):
        @agent_tool
        async def find_order(order: str) -> dict:
            """Look up what an order holds, and where it is."""
            await self._take(0.25)
            return {"order": order, "item": "Kettle", "paid": 49.0, "state": "delivered"}

        @agent_tool
        async def refund(order: str, euros: int, account: int) -> str:
            """Pay an amount back to the customer."""
            await self._take(0.45)
            self.refunds.append((order, euros, account))
            return f"Refunded {euros} euros."

        @agent_tool
        async def book_pickup(order: str) -> str:
            """Have the carrier fetch a parcel."""
            await self._take(0.4)
            if not self.is_carrier_up:
                raise ConnectionError(f"The carrier did not answer about {order}")
            return "Booked for Tuesday."

        @agent_tool(retry=Retry(attempts=3, first_delay=max(0.01, 0.5 * self.pace)))
        async def list_charges(order: str) -> list:
            """List an order's charges at the bank."""
            await self._take(0.3)
            if order not in self._busy_for:
                self._busy_for.add(order)
                raise TimeoutError("The bank is busy.")
            return [49.0, 49.0]

        @agent_tool
        async def print_label(order: str) -> str:
            """No worker serves this."""
            return "Printed."

        return find_order, refund, book_pickup, list_charges, print_label

    def _nodes(self):
        find_order, refund, book_pickup, list_charges, print_label = self._tools()

        @consumer(name="archive", subscribe_topics="notes")
        def archive(ctx):
            """Files each note."""
            self.archived.append(ctx.output)
            if self.archived.count(ctx.output) == 1:
                raise OSError(f"There is no room to file: {ctx.output}")

        def agent(name, description, script, **options):
            model = _Narrator(script, self.release)
            return Agent(
                name, description=description, model_client=model, pricing=PRICING, **options
            )

        printer = agent("printer", "Makes shipping labels.", _echo)
        printer.after_node(lambda ctx, output: FilePart(media_type="image/png", data=PICTURE))
        free = {"find_order", "book_pickup", "message_agent", "handoff_to_agent"}
        return [
            agent(
                "support",
                "Answers customers, and asks before it pays anything back.",
                self._support,
                tools=[find_order, refund, book_pickup],
                peers=[Messaging("billing"), Handoff("returns")],
                permission=ToolAllowlist(free, fallback=Interactive()),
            ),
            agent("billing", "Knows every charge.", self._billing, tools=[list_charges]),
            agent("returns", "Takes goods back.", self._returns, tools=[print_label]),
            agent("notes", "Takes notes for the archive.", _echo, publish_topic="notes"),
            Schedule("digest", agent="support", prompt="Sum up the year.", cron="0 8 29 2 *"),
            *(find_order, refund, book_pickup, list_charges, printer, archive),
        ]

    async def _support(self, request):
        await self._take(0.8)
        prompt, results = _turn_so_far(request)
        word, _, order = prompt.partition(" ")
        script = _scripts(order, results[-1] if results else "").get(word, [prompt])
        return script[min(len(results), len(script) - 1)]

    async def _billing(self, request):
        await self._take(0.55)
        prompt, results = _turn_so_far(request)
        order = prompt.split()[-1].strip("?")
        return "It was charged twice." if results else tool_call("list_charges", order=order)

    async def _returns(self, request):
        await self._take(0.6)
        if any(message.content.startswith("Label") for message in request.messages):
            return tool_call("print_label", order="A-1")
        return "Send it back within 30 days."


def _scripts(order, result):
    find = tool_call("find_order", order=order)
    # An account's number is too long for a float.
    pay = tool_call("refund", order=order, euros=49, account=12345678901234567891)
    consult = tool_call("message_agent", name="billing", message=order)
    handoff = tool_call("handoff_to_agent", name="returns", message=f"Take back {order}")
    return {
        "Find": [find, f"I found **{order}**."],
        "Refund": [["I will ask a colleague.", pay], f"Outcome: {result}"],
        "Collect": [tool_call("book_pickup", order=order), "It will be fetched."],
        "Return": [consult, handoff],
        "Survey": [[tool_call("find_order", order=f"A-{n}") for n in range(100)], "All are there."],
        "Label": [handoff],
        "Narrate": ["**First** half … and the second half."],
        "Hi,": [
            ["Let me look at that order.", tool_call("find_order", order="A-1042")],
            tool_call("message_agent", name="billing", message="What was charged for A-1042?"),
            tool_call("refund", order="A-1042", euros=49, account=40017733),
            SETTLED,
        ],
    }


def _turn_so_far(request):
    last = max(at for at, message in enumerate(request.messages) if message.role == "user")
    prompt, *rest = request.messages[last:]
    return prompt.content, [message.content for message in rest if message.role == "tool"]


def _echo(request):
    return request.messages[-1].content
