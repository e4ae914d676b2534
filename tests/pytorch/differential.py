"""Prints what many uses of PyTorch give. INSTRUMENT says when to instrument, if at all."""

import copy
import json
import os
import warnings

import ifrt_profiling

ledger = ifrt_profiling.Ledger()


def instrument_if(when):
    if os.environ["INSTRUMENT"] == when:
        ifrt_profiling.instrument()


instrument_if("before its import")
import torch  # noqa: E402

instrument_if("before Dynamo's")
import torch._dynamo  # noqa: E402
import transformers  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

instrument_if("last")


class Breaking(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x + 1 if x.sum().item() > 0 else x - 1


class OwnCall(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 2


def hooked():
    (module := nn.Linear(4, 4)).register_forward_hook(lambda module, args, output: output + 1)
    return module


def net(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 4), middle(), nn.Linear(4, 4))


def compiled(target, **settings):
    def noting(graph, inputs):
        graphs.append([f"{node.op} {node.name}" for node in graph.graph.nodes])
        return graph

    return torch.compile(target, backend=noting, **settings)


def in_place(module):
    module.compile(backend="aot_eager")
    return module


def gradient(module):
    checkpoint(module, x.clone().requires_grad_(), use_reentrant=False).sum().backward()
    return module[0].weight.grad


def gpt():
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=50)
    return transformers.GPT2LMHeadModel(config).eval()


x, tokens = torch.linspace(-1, 1, 8).reshape(2, 4), torch.tensor([[1, 2, 3]])
CASES = {
    "plain": lambda: net()(x),
    "a wrong shape": lambda: net()(x.T),
    "a wrong keyword": lambda: net()(x, module=1),
    "no forward": lambda: nn.Module()(),
    "nested tensors": lambda: nn.ReLU()(torch.nested.nested_tensor([x, x[:1]])).unbind()[1],
    "sparse tensors": lambda: nn.Identity()(x.to_sparse()).to_dense(),
    "meta tensors": lambda: net().to("meta")(x.to("meta")).shape,
    "gradients": lambda: gradient(net()),
    "vmap": lambda: torch.vmap(net())(x),
    "functional_call": lambda: torch.func.functional_call(nn.PReLU(), {"weight": x[0, :1]}, x),
    "a whole graph": lambda: compiled(net(), fullgraph=True)(x),
    "a function of modules": lambda: compiled(lambda x, m: m(m(x)), fullgraph=True)(x, net()),
    "a hook": lambda: compiled(net(hooked), fullgraph=True)(x),
    "its own __call__": lambda: compiled(net(lambda: OwnCall(4, 4)), fullgraph=True)(x),
    "a break inside": lambda: compiled(net(lambda: Breaking(4, 4)))(x),
    "a break at the top": lambda: compiled(Breaking(4, 4))(x),
    "a forbidden break": lambda: compiled(net(lambda: Breaking(4, 4)), fullgraph=True)(x),
    "many classes": lambda: [compiled(type("M", (Breaking,), {})(4, 4))(x) for _ in range(3)],
    "compiled twice": lambda: compiled(compiled(lambda x: x.sin()))(x),
    "one inside another": lambda: compiled(lambda x, f: f(x) + 1)(x, compiled(lambda x: x.cos())),
    "compiling inside": lambda: compiled(lambda x: torch.compile(torch.sin, backend="eager")(x))(x),
    "as a decorator": lambda: torch.compile(backend="eager")(lambda x: x + 1)(x),
    "disabled": lambda: torch.compile(abs, disable=True) is abs,
    "new shapes": lambda: list(map(compiled(net()), [x, x[:1], x.repeat(2, 1), x.repeat(3, 1)])),
    "in place": lambda: in_place(net(lambda: Breaking(4, 4)))(x),
    "an error in a graph": lambda: compiled(net())(x.T),
    "its forward": lambda: compiled(net()).forward(x),
    "a copy": lambda: copy.deepcopy(torch.compile(net(), backend="eager"))(x),
    "run only": lambda: torch._dynamo.run(net())(x),
    "kept out": lambda: compiled(net(lambda: torch.compiler.disable(nn.Tanh())))(x),
    "explain": lambda: torch._dynamo.explain(net(lambda: Breaking(4, 4)))(x).graph_break_count,
    "cond": lambda: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "fx": lambda: torch.fx.symbolic_trace(net()).code,
    "jit.trace": lambda: torch.jit.trace(net(), x).code,
    "export": lambda: [n.name for n in torch.export.export(net(), (x,)).graph.nodes],
    "strict": lambda: [n.name for n in torch.export.export(net(), (x,), strict=True).graph.nodes],
    "generate": lambda: gpt().generate(tokens, max_new_tokens=4, do_sample=True),
    "a transformer": lambda: compiled(gpt())(tokens).logits,
}

found = {}
for name, case in CASES.items():
    torch.manual_seed(0), torch.compiler.reset(), torch._dynamo.utils.counters.clear()
    graphs = []
    with warnings.catch_warnings(record=True) as warned, ifrt_profiling.trace():
        try:
            result = repr(case())
        except Exception as error:
            result = [type(error).__name__, str(error).splitlines()[0]]
    counts = torch._dynamo.utils.counters
    breaks = sorted(reason.splitlines()[0] for reason in counts["graph_break"].elements())
    found[name] = result, graphs, breaks, counts["frames"], [str(each.message) for each in warned]
ledger.close()
print(json.dumps(found | {"records": len(ledger.records())}))
