"""Train on the served model's own samples, and broadcast the new weights to it after each step.

    python run.py &
    python examples/trainer.py HuggingFaceTB/SmolLM2-135M-Instruct

The reward is the share of a sample's tokens that have even ids. It needs transformers.
"""

import argparse
import json
import os
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

BUCKET_BYTES = 512 << 20


class Server:
    def __init__(self, url: str) -> None:
        self.url, self._thread = url, ThreadPoolExecutor(1)

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        key = os.environ.get("PARTITA_ADMIN_KEY", "")
        request = urllib.request.Request(self.url + route, data, {"Authorization": f"Bearer {key}"})
        try:
            with urllib.request.urlopen(request) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise SystemExit(f"{route}: {json.load(error)['error']['message']}") from None

    def join(self, backend: str, host: str = "127.0.0.1") -> None:
        """Make a process group in which this process is rank 0, and the server's ranks follow."""
        parallel = self.call("/server_info")["plan"]["parallel"]
        size = 1 + parallel["dp"] * parallel["pp"] * parallel["tp"]
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        place = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        body = place | {"group_name": "trainer", "backend": backend}
        joined = self._thread.submit(self.call, "/init_weights_update_group", body)
        for prefix in ("trainer", "trainer/", "cuda/" if backend == "nccl" else "cpu/"):
            store = dist.PrefixStore(prefix, store)
        kind = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
        self._group = kind(store, 0, size)
        joined.result()

    def send(self, tensors: dict[str, torch.Tensor], version: str) -> list[Any]:
        """Requests wait from the first bucket to the last. Returns each bucket's reply."""
        self.call("/begin_weight_update", {})
        replies, bucket = [], {}
        for count, (name, tensor) in enumerate(tensors.items(), 1):
            bucket[name] = tensor.detach().contiguous()
            if count == len(tensors) or sum(t.nbytes for t in bucket.values()) >= BUCKET_BYTES:
                replies.append(self._broadcast(bucket))
                bucket = {}
        self.call("/end_weight_update", {"weight_version": version})
        return replies

    def leave(self) -> None:
        self.call("/destroy_weights_update_group", {"group_name": "trainer"})
        self._group.abort()

    def _broadcast(self, bucket: dict[str, torch.Tensor]) -> Any:
        body = {
            "names": list(bucket),
            "dtypes": [str(tensor.dtype) for tensor in bucket.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.values()],
            "group_name": "trainer",
        }
        reply = self._thread.submit(self.call, "/update_weights_from_distributed", body)
        sent = [self._group.broadcast([tensor]) for tensor in bucket.values()]
        answer = reply.result()  # first, since a refused call receives nothing
        for work in sent:
            work.wait()
        return answer


def main() -> None:
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the checkpoint that the server runs")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--save", help="a folder for the trained model")
    options = parser.parse_args()

    server = Server(options.url)
    device = server.call("/server_info")["plan"]["device"]
    # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
    os.environ.setdefault("NCCL_HOSTID", "trainer")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.Adam(model.parameters(), options.rate)
    server.join("nccl" if device == "cuda" else "gloo")

    prompt = server.call("/tokenize", {"prompt": "Once upon a time"})["tokens"]
    for step in range(1, options.steps + 1):
        sampling = {"n": 8, "max_new_tokens": 16, "ignore_eos": True, "sampling_seed": step}
        samples = server.call("/generate", {"input_ids": prompt, "sampling_params": sampling})
        ids = torch.tensor([prompt + sample["output_ids"] for sample in samples], device=device)
        sampled = ids[:, len(prompt) :]
        rewards = (sampled % 2 == 0).float().mean(1)
        logprobs = model(ids).logits[:, len(prompt) - 1 : -1].log_softmax(-1)
        chosen = logprobs.gather(2, sampled[..., None]).sum((1, 2))
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) * chosen).mean().backward()
        optimizer.step()
        server.send(model.state_dict(), f"step-{step}")
        version = samples[0]["meta_info"]["weight_version"]
        print(f"step {step}: reward {rewards.mean():.2f} with the weights {version}")
    server.leave()
    if options.save:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
