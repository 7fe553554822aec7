"""What a report says of a streamed model."""

from tvm_cmsis_ext.layers.stream import Streaming

_MOST_STOPS = 3  # --json has them all


def remarks(stream: Streaming) -> list[str]:
    hop = f"A hop of {stream.hop} of the {stream.window} frames along axis {stream.axis}"
    saves = stream.share_of_work < 1
    work = f"does {_percent(stream.share_of_work)} of the whole window's work" if saves else "saves nothing"
    said = [f"{hop} {work}."]
    for stop in stream.stops[:_MOST_STOPS]:
        name = f" {stop.name!a}" if stop.name else ""
        said.append(f"Streaming stops at {stop.operator}{name}: {stop.reason}.")
    if better := stream.better:
        said.append(
            f"--stream {better.hop} would save more: it does {_percent(better.share_of_work)} in each run."
        )
    elif not saves:
        said.append("Nor does another hop along this axis. If time lies along another, give --stream-axis.")
    return said


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
