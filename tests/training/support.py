"""Other weights for a tiny model, and the ways in which a trainer sends them."""

import base64
import shutil
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save, save_file

from tests.support.engine import random_prompts, reference_logprobs, reference_model

DISK, TENSOR = "/update_weights_from_disk", "/update_weights_from_tensor"
DISTRIBUTED = "/update_weights_from_distributed"
SLEEP, WAKE = "/release_memory_occupation", "/resume_memory_occupation"
PROMPT = random_prompts(200, seed=5)[0]
GREEDY = {"temperature": 0, "ignore_eos": True}


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def retrained(folder, target, seed=1):
    """A copy of the checkpoint in which every tensor has changed."""
    shutil.copytree(folder, target)
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: tensor + torch.randn(tensor.shape, generator=generator) * tensor.std() / 2
        for name, tensor in tensors_in(folder).items()
    }
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def request(prompt=PROMPT, count=6, **fields):
    sampling = GREEDY | {"max_new_tokens": count}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | fields


def assert_from(model, reply, prompt=PROMPT):
    """`model` is transformers' or peft's, or a checkpoint for transformers."""
    model = model if callable(model) else reference_model(model)
    tokens = reply["output_ids"]
    expected = reference_logprobs(model, prompt + tokens[:-1])[len(prompt) - 1 :]
    assert tokens == expected.argmax(-1).tolist()
    found = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert found == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


def assert_serves(server, model, cached=0, **fields):
    reply = server.ok("/generate", request(**fields))
    assert_from(model, reply)
    assert cached is None or reply["meta_info"]["cached_tokens"] == cached
    return reply["meta_info"]


def assert_generates(llm, model, version, /, **params):
    (result,) = llm.generate(PROMPT, max_tokens=6, logprobs=0, **GREEDY, **params)
    scores = {"output_token_logprobs": [[entry.logprob] for entry in result.logprobs]}
    assert_from(model, {"output_ids": result.token_ids, "meta_info": scores})
    assert result.weight_version == version
    return result.token_ids


def update_while_asleep(llm, weights):
    llm.sleep()
    llm.wake("weights")
    llm.update_weights(weights)
    llm.wake()


def assert_fails(reply, words, status=400):
    assert reply.status == status and words in reply.json["error"]["message"], reply.body
    assert not reply.json.get("success")


def as_body(tensors, **fields):
    return {"serialized_named_tensors": [base64.b64encode(save(tensors)).decode()]} | fields


def announcement(tensors, **fields):
    return fields | {
        "names": list(tensors),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def join(server, ranks=1, backend="gloo", timeout=60):
    """A group made as SGLang's trainers make theirs, with torch's own helper."""
    listener, name = socket.create_server(("127.0.0.1", 0)), "weight_update_group"
    port, size = listener.getsockname()[1], ranks + 1
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
    body = place | {"world_size": size, "backend": backend, "timeout": timeout}
    joining = server.send("/init_weights_update_group", body)
    store = dist.TCPStore("127.0.0.1", port, size, True, master_listen_fd=listener.detach())
    c10d = dist.distributed_c10d
    group, _ = c10d._new_process_group_helper(
        *(size, 0, [], dist.Backend(backend), dist.PrefixStore(name, store)),
        group_name=name,
        timeout=timedelta(seconds=60),
    )
    for registry in (c10d._world.pg_map, c10d._world.pg_names):  # the next test takes this name
        del registry[group]
    torch._C._distributed_c10d._unregister_process_group(name)
    assert joining.finish().json["success"]
    return group


def broadcast(server, group, tensors, **fields):
    pending = server.send(DISTRIBUTED, announcement(tensors, **fields))
    for tensor in tensors.values():
        group.broadcast([tensor]).wait()
    reply = pending.finish()
    assert reply.status == 200, reply.body
    return reply.json


def in_buckets(tensors, count):
    """Dealt out like cards, which splits every fused projection and every expert."""
    return [dict(sorted(tensors.items())[first::count]) for first in range(count)]
