"""What the frontend does between the engine's steps and its readers."""

import asyncio
import functools
import threading

import pytest

from framework.config.server import ServerConfig
from framework.control import UnloadAdapter
from framework.frontend import grammars
from framework.frontend.errors import CallError, RequestError
from framework.frontend.request import Job, Params
from framework.protocol import Abort
from framework.server.guard import Guard
from tests.frontend.scripted import ScriptedEngine


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 120))

    return run


def submit(engine, prompt="Hi", **params):
    return engine.frontend.submit([Job(prompt=prompt, params=Params(**params))], "name")


async def read(call):
    await call.wait()
    return [(delta.text, delta.finish) for delta in call.read()]


@on_a_loop
async def test_a_slow_reader_gets_one_merged_delta(tmp_path):
    engine = ScriptedEngine(tmp_path)
    call = await submit(engine)
    for letter in "abc":
        engine.step(letter)
    assert await read(call) == [("abc", None)]
    engine.step("d", "length")
    assert await read(call) == [("d", "length")] and call.over


@on_a_loop
async def test_first_and_last_tokens_are_not_paced(tmp_path):
    engine = ScriptedEngine(tmp_path)
    engine.frontend._pacer._resting = True  # as under load, and with no timer to end it
    call = await submit(engine)
    for letter, finish, prompt_reply in (
        ("a", None, True),
        ("b", None, False),
        ("c", "length", True),
    ):
        reading = asyncio.create_task(read(call))
        await asyncio.sleep(0)
        engine.step(letter, finish)
        await asyncio.sleep(0)
        assert reading.done() == prompt_reply
        reading.cancel()
        call.read()


@on_a_loop
async def test_a_stop_inside_a_step_of_several_tokens_drops_the_rest(tmp_path):
    engine = ScriptedEngine(tmp_path)
    call = await submit(engine, stop="bc")
    engine.step("abcde")
    engine.step("f")
    (delta,) = await call.collect()
    assert (delta.text, len(delta.tokens), delta.finish) == ("a", 3, "stop")
    assert engine.commands[-1] == Abort([engine.last.id])


@on_a_loop
async def test_one_failed_choice_fails_its_call_alone(tmp_path):
    engine = ScriptedEngine(tmp_path)
    other, call = await submit(engine), await submit(engine, n=2)
    engine.step([], "error", error="the logits hold NaN")
    with pytest.raises(CallError, match="NaN"):
        await call.collect()
    assert call.choices[0].id in engine.commands[-1].ids
    assert other.running and not other.error


@on_a_loop
async def test_f23_a_slow_grammar_times_out_and_stalls_nobody(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(grammars, "_compile", lambda *_: release.wait())
    engine = ScriptedEngine(tmp_path, grammar_seconds=0.05)
    try:
        with pytest.raises(RequestError, match=r"regex: .*server\.limits\.grammar_seconds"):
            await submit(engine, regex="slow")
        assert not engine.commands
        assert (await submit(engine, "long enough for a thread " * 100)).running
    finally:
        release.set()


@on_a_loop
async def test_a_huge_prompt_is_tokenised_aside_and_only_in_part(tmp_path, monkeypatch):
    engine = ScriptedEngine(tmp_path)
    call, release, sizes, encode = (
        await submit(engine),
        threading.Event(),
        [],
        engine.tokenizer.encode,
    )

    def held(text, special):
        sizes.append(len(text))
        assert release.wait(60), "it ran on the event loop"
        return encode(text, special)

    monkeypatch.setattr(engine.tokenizer, "encode", held)
    huge = asyncio.create_task(submit(engine, "word " * 4_000_000))
    while not sizes:
        await asyncio.sleep(0.001)
    engine.step(encode("a", False))
    assert await read(call) == [("a", None)]
    release.set()
    with pytest.raises(RequestError, match="maximum context length"):
        await huge
    assert sum(sizes) < 50_000


def test_without_an_admin_key_control_needs_a_loopback_bind():
    Guard(ServerConfig(), loopback=True).check_admin({})
    with pytest.raises(CallError, match="admin_key"):
        Guard(ServerConfig(api_key="k"), loopback=False).check_admin(
            {b"authorization": b"Bearer k"}
        )


@on_a_loop
async def test_the_ranks_drop_an_adapter_when_no_request_can_need_it(tmp_path):
    engine = ScriptedEngine(tmp_path)
    adapters, engine.refusal = engine.frontend.adapters, "one rank cannot read it"
    with pytest.raises(CallError, match="one rank"):
        await adapters.load("a", str(tmp_path))
    assert engine.commands[-1] == UnloadAdapter(1) and not adapters.folders

    engine.refusal = None
    await adapters.load("a", str(tmp_path))
    await submit(engine, lora_path="a")
    late = asyncio.ensure_future(submit(engine, "Hi" * 1000, lora_path="a"))
    await asyncio.sleep(0)  # its prompt is being encoded in a thread
    adapters.unload("a")
    with pytest.raises(RequestError, match="not a loaded adapter"):
        await late
    await asyncio.sleep(0.1)
    assert engine.commands[-1] is engine.last and engine.last.adapter == 2
    engine.step("a", "length")
    while engine.commands[-1] != UnloadAdapter(2):
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("name", ["scripted", "alias", "default"])
@on_a_loop
async def test_an_adapter_cannot_take_a_name_of_the_base_model(tmp_path, name):
    adapters = ScriptedEngine(tmp_path).frontend.adapters
    with pytest.raises(RequestError, match="means the base model"):
        await adapters.load(name, str(tmp_path))
    assert not adapters.folders
