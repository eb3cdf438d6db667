"""Ray Data, weight updates, rollouts and adapters, each against what it replaces.

Usage: python -m benchmarks.pipelines data|memory|update|rollouts|adapters PROMPTS [MODEL]
"""

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rayspec
from rayspec import Engine, SamplingParams
from rayspec.cluster.session import Cluster
from rayspec.config.settings import DEFAULT_DRAFT
from rayspec.tools.figures import cpu_name
from rayspec.tools.workload import read_prompts


def timed(work, *arguments):
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def data(model, chats):
    """Both sides start and stop their engine within their time."""
    prompts = [chat[0]["content"] for chat in chats[:1000]]
    params = SamplingParams(max_tokens=32, temperature=0.7, seed=1)

    def in_one_call():
        with Engine(model, progress=False) as engine:
            outputs, seconds = timed(engine.generate, prompts, params)
        print(f"Engine.generate alone: {seconds:.1f} s")
        return [each.token_ids for each in outputs]

    def as_dataset():
        dataset = ray.data.from_items(
            [{"id": n, "prompt": each} for n, each in enumerate(prompts)], override_num_blocks=20
        )
        rows = rayspec.data.generate(dataset, model, params=params).take_all()
        return [list(row["token_ids"]) for row in sorted(rows, key=lambda row: row["id"])]

    expected, ours = timed(in_one_call)
    found, theirs = timed(as_dataset)
    print(f"{len(prompts)} prompts: Engine {ours:.1f} s, Ray Data {theirs:.1f} s, ratio {ours / theirs:.2f}")
    print("The tokens are", "equal." if found == expected else "NOT equal.")


def memory(model, _):
    """The peak of all processes' proportional set sizes, over short prompts that are made as they are read."""
    for rows in 1000, 10_000:
        peak = [0]
        done = threading.Event()

        def watch(peak=peak, done=done):
            while not done.wait(1):
                with contextlib.suppress(psutil.Error):
                    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                    peak[0] = max(peak[0], sum(each.memory_full_info().pss for each in family))

        threading.Thread(target=watch).start()
        dataset = ray.data.range(rows, override_num_blocks=rows // 100).map(
            lambda row: {"prompt": f"{row['id']:05} is"}
        )
        target = {"model": model, "kv_cache_tokens": 4096}
        params = SamplingParams(max_tokens=4)
        count, seconds = timed(sum, (1 for _ in rayspec.data.generate(dataset, target, params=params).iter_rows()))
        done.set()
        print(f"{count} rows: {seconds:.0f} s, {peak[0] / 1e9:.2f} GB")
        time.sleep(10)  # for the engine's processes to end


def update(model, _):
    """Each way gets weights that are new to it, and its time ends with their first token."""
    trained = AutoModelForCausalLM.from_pretrained(model)
    params = SamplingParams(max_tokens=1)
    for parameter in trained.parameters():  # a trainer has changed them, so they are no longer pages of a file
        parameter.data = parameter.data.clone()
    engine = Engine(model, progress=False)
    times = defaultdict(list)

    def new_program(folder):
        command = "-m", "rayspec", "generate", "A", "--max-tokens", "1", "--target", folder
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            return timed(process.stdout.readline)[1]

    def new_engine(folder):
        nonlocal engine
        engine.close()
        engine = Engine(folder, progress=False)

    ways = {
        "a new engine on a Ray that stays up": new_engine,
        "an update from the folder": lambda folder: engine.update_weights(folder),
        "an update from tensors": lambda _: engine.update_weights(trained.named_parameters()),
        "sleep and wake": lambda _: (engine.sleep(), engine.wake()),
    }
    for _ in range(3):
        with tempfile.TemporaryDirectory() as root:
            for name in "program", "engine":
                AutoTokenizer.from_pretrained(model).save_pretrained(folder := f"{root}/{name}")
                times["saving the folder"].append(timed(trained.save_pretrained, folder)[1])
            os.sync()
            times["a new program"].append(new_program(f"{root}/program"))
            for name, way in ways.items():
                os.sync()
                times[name].append(timed(way, folder)[1] + timed(engine.generate, "A", params)[1])
    engine.close()
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


def rollouts(model, chats):
    """Tokens a second of 8 samples for each of 8 prompts. transformers gets the batch size that suits it best."""
    chats = chats[:8]
    params = SamplingParams(n=8, max_tokens=256, seed=0, logprobs=0, logprobs_mode="processed")
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def theirs(prompts_a_batch):
        tokens = 0
        for first in range(0, len(chats), prompts_a_batch):
            some = chats[first : first + prompts_a_batch]
            inputs = tokenizer.apply_chat_template(some, add_generation_prompt=True, padding=True, return_tensors="pt")
            options = {
                "do_sample": True,
                "top_k": 0,
                "num_return_sequences": params.n,
                "max_new_tokens": params.max_tokens,
            }
            answers = peer.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
            ends = answers == tokenizer.eos_token_id
            tokens += int((ends.cumsum(1) - ends.int() == 0).sum())
        return tokens

    torch.manual_seed(0)
    with Engine(model, progress=False) as engine:
        for number, batch in enumerate((1, 2, 8)):
            own = params.model_copy(update={"seed": 8 * number, "cache_salt": str(number)})
            outputs, ours = timed(engine.chat, chats, own)
            tokens, seconds = timed(theirs, batch)
            rate = sum(len(each.token_ids) for each in outputs) / ours
            their_rate = tokens / seconds
            print(f"rayspec {rate:.0f}, transformers in batches of {batch} {their_rate:.0f}: {rate / their_rate:.2f}")


def adapters(model, chats):
    """Requests with four adapters of rank 16 on every linear layer, against the same requests without them."""
    from peft import LoraConfig, get_peft_model

    with tempfile.TemporaryDirectory() as folder, Engine(model, "none", progress=False) as engine:
        config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), config).eval()
        for name in "0123":
            for parameter in (each for key, each in adapted.named_parameters() if "lora_B" in key):
                parameter.data.normal_(0, 0.01)
            adapted.save_pretrained(f"{folder}/{name}")
            seconds = timed(engine.add_lora, name, f"{folder}/{name}")[1]
            gaps = [logprob_gap(engine, adapted, chats[0], each) for each in (name, None)]
            print(f"{name}: loaded in {seconds:.2f} s, {gaps[0]:.4f} from PEFT's logprobs; base {gaps[1]:.2f}")
        del adapted, parameter
        gc.collect()
        for count in 4, 16:
            ratios = []
            for repeat in range(9):
                plain = SamplingParams(max_tokens=48, ignore_eos=True, temperature=0)
                apart = [plain.model_copy(update={"cache_salt": f"{count} {repeat} {n}"}) for n in range(count)]
                mixed = [each.model_copy(update={"lora": str(n % 4)}) for n, each in enumerate(apart)]
                turns = [("base", apart), ("adapted", mixed)][:: -1 if repeat % 2 else 1]
                took = {name: timed(engine.chat, chats[:count], params)[1] for name, params in turns}
                ratios.append(took["base"] / took["adapted"])
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{count} requests: {statistics.median(ratios):.2f} ({spread}) of the base model's speed")


def logprob_gap(engine, adapted, chat, name):
    """The largest difference from PEFT, over the 20 likeliest tokens at each position of a prompt."""
    (output,) = engine.chat(chat, SamplingParams(max_tokens=1, prompt_logprobs=20, lora=name))
    with torch.no_grad():
        theirs = adapted(torch.tensor([output.prompt_token_ids])).logits[0].log_softmax(1)
    return max(
        abs(v - float(theirs[n, t])) for n, each in enumerate(output.prompt_logprobs) for t, v in each.top.items()
    )


if __name__ == "__main__":
    measure, prompts, *model = sys.argv[1:]
    print(cpu_name())
    cluster = Cluster.acquire()
    try:
        globals()[measure](*model or [DEFAULT_DRAFT], read_prompts(Path(prompts), None))
    finally:
        cluster.release()
