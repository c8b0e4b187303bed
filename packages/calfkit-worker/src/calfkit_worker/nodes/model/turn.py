"""One turn of an agent's model."""

from collections.abc import Callable
from contextlib import aclosing

from calfkit_core.content import transcript
from calfkit_core.content.transcript import RawMessage
from calfkit_turns.cost import Bill
from calfkit_turns.events import closing_events
from calfkit_turns.stop_reasons import Stop
from calfkit_turns.turn import ModelTurn
from calfkit_worker.contract.context import StepState
from calfkit_worker.nodes.model.faults import NoAnswerError
from calfkit_worker.nodes.model.meter import Meter
from calfkit_worker.nodes.model.progress import ProgressSender
from calfkit_worker.nodes.model.slimming import slim
from calfkit_worker.nodes.model.spans import traced


async def take_turn(
    turn: ModelTurn,
    step: StepState,
    meter: Meter,
    progress: ProgressSender,
    fresh_id: Callable[[str], str],
    is_last_try: bool,
) -> RawMessage:
    """Return the model's answer or calls. Any other ending raises, for `describe_failure`."""
    bill = Bill()
    while True:
        # Streaming costs more, so it is only for a caller who asked.
        with traced(turn):
            async with aclosing(turn.ask(stream=bool(step.call.progress))) as chunks:
                async for chunk in chunks:
                    progress.send(chunk)
        meter.charge(step, turn.bill)
        bill += turn.bill
        if not turn.goes_on:
            break
        meter.admit(step)
    response = slim(turn.response)
    for call in transcript.parts_of(response, "tool-call"):
        call["tool_call_id"] = fresh_id(call["tool_call_id"])
    text, streamed = transcript.text_in(response), turn.streamed
    if step.call.progress:
        if not text.startswith(streamed):  # What looked like the answer was reasoning.
            progress.discard()
            streamed = ""
        for event in closing_events(response, turn.ending, meter.price(bill), streamed):
            progress.send(event)
    # A call that was cut off is refused, and the model may make a shorter one.
    may_shorten = turn.ending.stop is Stop.CUT_OFF and turn.response.tool_calls and not is_last_try
    if not (turn.ending.stop in (Stop.ANSWER, Stop.CALLS) or may_shorten):
        raise NoAnswerError(turn.ending, None if step.withholds_text else text, turn.settings)
    return response
