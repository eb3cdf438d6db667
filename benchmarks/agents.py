"""What `prediction` gains on edits of a file, and what the suffix history gains on an agent's session. Greedy.

Usage: python benchmarks/agents.py edits|session [--target MODEL] [--draft MODEL] [--set KEY=VALUE]...
"""

import argparse
import json
import uuid
from collections import Counter

from rayspec import Engine
from rayspec.actors.router.actor import Router
from rayspec.api.service import Service
from rayspec.config.parsing import parse_overrides
from rayspec.config.settings import build_config, merge, model_settings
from rayspec.tools.figures import cpu_name
from rayspec.tools.variants import require_no_adapters

FILE = """import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    quantity: int


def load_items(path):
    items = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            items.append(Item(row["name"], float(row["price"]), int(row["quantity"])))
    return items


def total_value(items):
    return sum(item.price * item.quantity for item in items)


def low_stock(items, limit=5):
    return [item.name for item in items if item.quantity < limit]


def print_report(items):
    for item in sorted(items, key=lambda item: item.name):
        print(f"{item.name:20} {item.quantity:5} {item.price:8.2f}")
    print(f"Total: {total_value(items):.2f}")
    for name in low_stock(items):
        print(f"Reorder {name}")


if __name__ == "__main__":
    print_report(load_items("stock.csv"))
"""
EDITS = [
    "Rename the class Item to Product.",
    "Change the default limit from 5 to 10, and the file name to inventory.csv.",
    "Add a docstring to the function total_value.",
]
# The speculation settings of each variant, and whether it sends the file as its prediction
EDIT_VARIANTS = {
    "plain": ({"length": 0}, False),
    "the draft model alone": ({"lookup": False}, False),
    "the draft model and prediction": ({"lookup": False}, True),
    "the defaults": ({}, False),
    "the defaults and prediction": ({}, True),
}

ORDERS = {
    1000 + 37 * n: {"item": item, "status": status, "days_to_delivery": 1 + 3 * n % 7, "total": 19.5 + 11 * n}
    for n, (item, status) in enumerate(
        zip(
            ["lamp", "kettle", "backpack", "keyboard", "tent", "mirror", "blender", "jacket", "rug", "helmet"],
            ["shipped", "packed", "delayed", "shipped", "packed"] * 2,
            strict=True,
        )
    )
}
QUESTIONS = ["Where is order {}?", "Please cancel order {}.", "What did order {} cost, and when will it come?"]
ORDER_ID = {"type": "object", "properties": {"order_id": {"type": "integer"}}, "required": ["order_id"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": ORDER_ID}}
    for name, description in (("get_order", "Look up an order."), ("cancel_order", "Cancel an order."))
]
MOST_TURNS = 3


class Server:
    """Answers chat bodies as `rayspec serve` does, under speculation settings that change from one to the next."""

    def __init__(self, engine, settings):
        self._connection = engine._connection
        self._settings = settings
        self._service = Service(self._connection.handle)

    def tune(self, speculation):
        self._connection.ask(Router.retune, build_config(self._settings, {"speculation": speculation}))

    def chat(self, counts, **body):
        """Return the message, and add its stats to `counts`."""
        call = self._service.chat({"temperature": 0} | body)
        response = call.response(self._connection.pieces(call.requests))
        (stats,) = call.usage.stats
        counts.update(tokens=stats.generated_tokens - 1, rounds=stats.rounds, requests=1)
        counts.update(seconds=stats.total_seconds - stats.first_token_seconds)
        counts.update(prompt=stats.prompt_tokens, cached=stats.cached_tokens)
        return response["choices"][0]["message"]


def report(results):
    first = next(iter(results.values()))
    for name, found in results.items():
        rate = found["tokens"] / found["seconds"]
        print(
            f"  {name}: {rate:.1f} tokens/s ({rate * first['seconds'] / first['tokens']:.2f}x), "
            f"{found['tokens'] / found['rounds']:.2f} tokens a round, {found['tokens']} tokens, "
            f"{found['cached'] / found['prompt']:.0%} of {found['prompt']} prompt tokens cached"
        )


def edits(server):
    """Each turn asks for the whole file again. The variants take turns, each with a cache and a history of its own."""
    counts = {name: Counter() for name in EDIT_VARIANTS}
    messages = []
    file = FILE
    for turn, edit in enumerate(EDITS):
        shown = "" if turn else f"```python\n{FILE}```\n\n"
        messages.append({"role": "user", "content": f"{shown}{edit} Reply with the whole file and nothing else."})
        answers = set()
        now = {name: Counter() for name in EDIT_VARIANTS}
        for name, (speculation, predicts) in list(EDIT_VARIANTS.items())[:: -1 if turn % 2 else 1]:
            server.tune(speculation)
            prediction = {"type": "content", "content": file} if predicts else None
            body = {"messages": messages, "max_tokens": 500, "cache_salt": name, "prediction": prediction}
            answers.add(server.chat(now[name], **body)["content"])
            counts[name] += now[name]
        (answer,) = answers
        messages.append({"role": "assistant", "content": answer})
        before = file
        file = answer.partition("```python\n")[2].partition("```")[0] or answer
        print(f"Turn {turn + 1} changed {len(set(file.splitlines()) - set(before.splitlines()))} lines.")
        report(now)
    return counts


def record_session(server):
    """Run an agent over ten customers' questions, and return each request's messages with its answer."""
    recorded = []
    salt = uuid.uuid4().hex
    for number, order in enumerate(ORDERS):
        system = {"role": "system", "content": "You are a shop's support agent. Use the tools, and answer politely."}
        messages = [system, {"role": "user", "content": QUESTIONS[number % len(QUESTIONS)].format(order)}]
        for _ in range(MOST_TURNS):
            message = server.chat(Counter(), messages=messages, tools=TOOLS, max_tokens=150, cache_salt=salt)
            recorded.append((messages, message))
            messages = [*messages, message]
            for call in message.get("tool_calls", ()):
                found = ORDERS[order] if call["function"]["name"] == "get_order" else {"cancelled": True}
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(found)})
            if "tool_calls" not in message:
                break
    return recorded


def session(server):
    """Replay the session under each variant, from an empty history."""
    recorded = record_session(server)
    counts = {"without the history": Counter(), "with the history": Counter()}
    print(f"{sum('tool_calls' in message for _, message in recorded)} of {len(recorded)} answers call a tool.")
    for name, suffix in zip(counts, (False, True), strict=True):
        server.tune({"suffix": suffix})
        for messages, expected in recorded:
            message = server.chat(counts[name], messages=messages, tools=TOOLS, max_tokens=150, cache_salt=name)
            assert message["content"] == expected["content"]
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["edits", "session"])
    parser.add_argument("--target")
    parser.add_argument("--draft")
    parser.add_argument("--set", action="append", default=["target.kv_cache_tokens=8192"])
    asked = parser.parse_args()
    settings = merge(model_settings(asked.target, asked.draft), parse_overrides(asked.set))
    require_no_adapters(build_config(settings))
    with Engine(**settings) as engine:
        results = {"edits": edits, "session": session}[asked.measure](Server(engine, settings))
    print(f"In all, on {cpu_name()}:")
    report(results)
