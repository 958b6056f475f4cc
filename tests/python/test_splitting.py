"""Unedited models in a pipeline: what crosses the cuts, where they go, and what is refused."""

import pytest
import torch
from reference import Turn, assert_identical, linears, rank, size
from staged import SYNCHRONOUS, Residual, Staged, next_word, rows, squares, tower, words
from test_activations import UNet
from torch import nn
from torch.utils.checkpoint import checkpoint

import aliquot


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 9)
        self.body = tower(4)
        self.head = nn.Linear(9, 37, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


def tied_loss(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1).flatten())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("schedule", SYNCHRONOUS)
def test_tied_copies_stay_equal_and_count_once_in_the_norm(schedule):
    scenario = Staged(Tied, tied_loss, words, clip=0.2)
    model, *_ = scenario.check(pipeline=3, schedule=schedule)
    assert aliquot.stats(model).grad_norm > 0.2
    copies = [None] * 3
    torch.distributed.all_gather_object(
        copies, None if rank() == 1 else model.head.weight.detach().clone()
    )
    assert torch.equal(copies[0], copies[2])


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Cube(torch.autograd.Function):
    """Gives a view of a tensor that autograd does not know, as kernels' wrappers do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x.flatten() ** 3).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient


def side_tensor_on_even_batches(m, x):
    h, side, mask = m["a"](x), m["b"](x).sin(), (m["a"](x) > 0).long()
    h = m["d"](m["c"](h).tanh())
    return m["f"](m["e"](h * mask)) + (side if len(x) % 2 == 0 else 0)


def shapes_and_branches_from_the_data(m, x):
    h = m["b"](m["a"](x))
    picked = (h[:, 0] >= h[:, 0].median()).nonzero().flatten()
    counts = torch.bincount(h.argmax(1), minlength=9).tolist()
    h = m["d"](m["c"](h[picked])) * (2 if h.sum().item() > 0 else 0.5)
    return m["f"](m["e"](h)).sum(0) / (1 + counts[3]) + x


def writes_across_cuts(m, x):
    out = torch.zeros(3, *x.shape)
    out[0] = m["b"](m["a"](x))
    last = out[2]
    h = m["c"](out[0].clone()).relu_()
    out[1] += m["d"](h)
    last.copy_(m["e"](h))
    return m["f"](out.sum(0))


def views_across_cuts(m, x):
    first, second, third = m["b"](m["a"](x)).t().contiguous().t().split(3, -1)
    h = torch.cat([third, first, second], -1).t().reshape(-1).view(9, -1).t()
    h = m["d"](m["c"](h)).detach() + h
    return m["f"](m["e"](h))[:, :3].repeat(1, 3) * first.repeat(1, 3) + m["d"](x)


def functions_across_cuts(m, x):
    early = Cube.apply(m["b"](m["a"](x)).tanh())[:, 1:]
    h = Reversal.apply(m["d"](m["c"](nn.functional.pad(early, (0, 1)))))
    return m["f"](m["e"](h)) + early.sum(-1, keepdim=True)


def hooks_on_what_crosses(m, x):
    h = m["b"](m["a"](x)).tanh()
    if h.requires_grad:
        h.register_hook(lambda gradient: 3 * gradient)
    return m["f"](m["e"](m["d"](m["c"](h))))


def stages_that_are_passed_by(m, x):
    h = m["b"](m["a"](x))
    if len(x) != 3:
        h = m["d"](m["c"](h))
    return h if len(x) == 4 else m["f"](m["e"](h))


def the_batch_is_written(m, x):
    x.mul_(2)
    return m["f"](m["e"](m["d"](m["c"](m["b"](m["a"](x))) + x))) - x


def seeded_noise(m, x):
    generator = torch.Generator().manual_seed(len(x))
    torch.manual_seed(len(x))
    for name in "abcdef":
        x = nn.functional.dropout(m[name](x), 0.3) + torch.randn(x.shape, generator=generator)
    return x


def checkpointed(reentrant):
    def forward(m, x):
        x = x.clone().requires_grad_()
        for first, second in ("ab", "cd", "ef"):
            x = checkpoint(
                lambda x, a=m[first], b=m[second]: x + b(a(x.sin())).tanh(),
                x,
                use_reentrant=reentrant,
            )
        return x

    return forward


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m["f"](m["e"](m["d"](m["c"](m["b"](m["a"](x)))))).float()


def a_frozen_start(m, x):
    with torch.no_grad():
        x = m["b"](m["a"](x))
    return m["f"](m["e"](m["d"](m["c"](x))))


def one_layer_everywhere(m, x):
    for name in "bcdef":
        x = m["a"](m[name](x)).tanh()
    return x


def a_weight_in_a_product_and_outside_it(m, x):
    h = m["d"](m["c"](m["b"](m["a"](x)))) * m["d"].weight[0]
    return m["f"](m["e"](h).tanh()) + m["f"].bias.square()


def views_of_one_tensor_are_broadcast(m, x):
    h = m["b"](m["a"](x)).exp()
    normal = torch.distributions.Normal(h[:, :8], h[:, 8:])
    out = m["f"](m["e"](m["d"](m["c"](x))))
    return out + normal.log_prob(out[:, 1:]).mean()


def modes_are_set_around_the_cuts(m, x):
    m["a"].requires_grad_(False)
    frozen = m["a"](x)
    m["a"].requires_grad_(True)
    h = m["a"](x)
    m["a"].requires_grad_(False)
    torch.set_grad_enabled(False)
    target = m["c"](m["b"](x))
    torch.set_grad_enabled(True)
    out = m["f"](m["e"](m["d"](h + frozen))) + target
    m["a"].requires_grad_(True)
    return out


def tensors_that_no_operator_made(m, x):
    for _ in range(8):
        x.sin()
        scale = torch.tensor([1.0] * 9)
        scale *= 0.5
    return m["f"](m["e"](m["d"](m["c"](m["b"](m["a"](x)) * scale)))) * scale


PROGRAMS = {
    each.__name__: each
    for each in (
        side_tensor_on_even_batches,
        shapes_and_branches_from_the_data,
        writes_across_cuts,
        views_across_cuts,
        functions_across_cuts,
        hooks_on_what_crosses,
        stages_that_are_passed_by,
        the_batch_is_written,
        seeded_noise,
        under_autocast,
        a_frozen_start,
        one_layer_everywhere,
        a_weight_in_a_product_and_outside_it,
        views_of_one_tensor_are_broadcast,
        modes_are_set_around_the_cuts,
        tensors_that_no_operator_made,
    )
} | {"reentrant": checkpointed(True), "non_reentrant": checkpointed(False)}


def of_program(forward, **fields):
    return Staged(
        lambda: linears("abcdef"), lambda m, x: squares(lambda x: forward(m, x), x), **fields
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    scenario = of_program(PROGRAMS[name], clip=1.0, tolerance=1e-4 if "autocast" in name else 1e-5)
    for schedule in ("gpipe", "1f1b", "zero-bubble"):
        scenario.check(pipeline=3, schedule=schedule, cuts=["c", "e"])
    scenario.check(pipeline=3, schedule="1f1b" if "reentrant" in name else "interleaved")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["side_tensor_on_even_batches", "writes_across_cuts"])
def test_named_cuts_need_no_example(name):
    of_program(PROGRAMS[name]).check(pipeline=3, cuts=["c", "e"], example=None)


@pytest.mark.ranks(3)
def test_a_skip_connection_passes_the_stage_between():
    def forward(m, x):
        wide = m["b"](m["a"](x)).repeat(5000, 1, 1)
        return m["f"](m["e"](m["d"](m["c"](x)))) + wide.mean(0)

    scenario = of_program(forward, steps=1, count=lambda *_: 1)
    model, optimizer = scenario.prepared(pipeline=3, cuts=["c", "e"], example=None)
    before = aliquot.stats(model).bytes_received
    scenario.train(model, optimizer)
    received = aliquot.stats(model).bytes_received - before
    assert received < 20_000 if rank() == 1 else received >= 5000 * 2 * 9 * 4


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("schedule", ["gpipe", "zero-bubble"])
def test_a_u_net(schedule):
    def loss(model, x):
        return (model(x) - x).square().sum(), x.numel()

    volumes = lambda turn: turn.numbers(1, 1, 8, 8, 8 + 4 * (turn.index % 2))  # noqa: E731

    def build():
        model = UNet(4)
        for block in (*model.down, *model.up):
            block[-1].p = 0
        return model

    Staged(build, loss, volumes, count=lambda *_: 2, steps=2).check(
        pipeline=size(), schedule=schedule
    )


@pytest.mark.ranks(2)
def test_recurrent_layers_and_torchs_transformer():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(9, 9, batch_first=True)
            self.layers = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(9, 3, 12, 0.0, batch_first=True),
                2,
                enable_nested_tensor=False,
            )
            self.cell = nn.GRUCell(9, 9)

        def forward(self, x):
            x, (hidden, _) = self.lstm(x)
            return self.cell(self.layers(x).mean(1), hidden[0])[:, None]

    Staged(Mixed, batch=lambda turn: turn.numbers(2, 3 + turn.index, 9)).check(
        pipeline=2, schedule="interleaved"
    )


@pytest.mark.ranks(2)
def test_a_buffer_that_is_assigned_anew():
    class Centred(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(9))

        def forward(self, x):
            self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
            return super().forward(x - self.centre)

    scenario = Staged(lambda: nn.Sequential(*(Centred() for _ in range(4))))
    model, _, expected = scenario.check(pipeline=2, cuts="2")
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))


@pytest.mark.ranks(4)
def test_dropout_does_not_depend_on_the_cuts_and_leaves_the_ranks_random_state_alike():
    def build():
        return nn.Sequential(*(nn.Sequential(Residual(), nn.Dropout(0.1 * i)) for i in range(1, 7)))

    scenario = Staged(build)
    first = scenario.weights(pipeline=2, cuts="1")
    draws = [None] * 4
    torch.distributed.all_gather_object(draws, torch.rand(1).item())
    assert len(set(draws)) == 1
    assert_identical(scenario.weights(pipeline=2, cuts="4", schedule="gpipe"), first)

    model, _ = scenario.prepared(pipeline=4)
    same = [rows(Turn(0, 0))]
    losses = {aliquot.eval_step(model, squares, same * count) for count in (1, 1, 2)}
    assert len(losses) == 3


@pytest.mark.ranks(2, 4)
def test_equal_blocks_are_divided_equally_and_a_rank_holds_only_its_own():
    scenario = Staged(lambda: tower(8, 64), batch=lambda turn: turn.numbers(32, 64), steps=1)
    expected = scenario.weights(pipeline=size(), unit_bytes=None)
    torch.manual_seed(0)
    with aliquot.empty_weights():
        model = scenario.build()
    example = (squares, scenario.batch(Turn(0, 0)))
    model, optimizer = aliquot.prepare(
        model, scenario.optimizer(model), pipeline=size(), example=example
    )
    scenario.train(model, optimizer)
    assert_identical(aliquot.full_state_dict(model), expected)
    stats = aliquot.stats(model)
    for stage in range(size()):
        assert f"stage {stage} begins at {stage * 8 // size()}." in stats.plan
    whole = 4 * sum(parameter.numel() for parameter in model.parameters())
    assert stats.memory["host"]["weights"] == pytest.approx(whole / size(), rel=0.02)
    with pytest.raises(RuntimeError, match=r"train_step"):
        model(example[1])


def language_model(name, **settings):
    import transformers

    sizes = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    if name != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, **(sizes | ids | settings))
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("gemma2", {}),
        ("mixtral", {"num_local_experts": 4}),
        ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    ],
)
def test_transformers_language_models(name, settings):
    scenario = Staged(lambda: language_model(name, **settings), next_word, words, steps=2)
    scenario.check(pipeline=3, schedule="zero-bubble")
    scenario.check(pipeline=3, schedule="interleaved")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_loss_masks_and_checkpointing(reentrant):
    def build():
        model = language_model("llama")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def batch(turn):
        ids = words(turn)
        mask = (torch.arange(ids.shape[1]) < torch.tensor([[3], [99]])).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}

    Staged(build, lambda model, batch: model(**batch).loss, batch).check(
        pipeline=2, schedule="zero-bubble"
    )


@pytest.mark.ranks(4)
def test_an_encoder_and_a_decoder():
    def build():
        import transformers

        config = transformers.T5Config(
            vocab_size=37,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )
        return transformers.T5ForConditionalGeneration(config)

    Staged(build, lambda model, ids: model(ids, labels=ids[:, 1:].contiguous()).loss, words).check(
        pipeline=4
    )


@pytest.mark.ranks(2)
def test_reading_results_after_the_last_weight_is_fine():
    seen = []

    def loss(model, x):
        out = model(x)
        seen.append(out.detach().numpy().shape)
        return out.square().mean()

    Staged(loss=loss).check(pipeline=2)


def reads_memory(m, x):
    h = m["a"](x)
    scale = h.detach().numpy().std()  # at fault
    return m["c"](m["b"](h / float(scale)))


def differentiates(m, x):
    out = m["b"](m["a"](x.requires_grad_()))
    return torch.autograd.grad(out.sum(), x, create_graph=True)[0]  # at fault


def communicates(m, x):
    h = m["a"](x)
    torch.distributed.all_reduce(h)  # at fault
    return m["b"](h)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("reads_memory", "NumPy"),
        ("differentiates", "backward pass inside"),
        ("communicates", "allreduce"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_by_its_line(name, cause):
    scenario = of_program(globals()[name])
    model, optimizer = scenario.fresh()
    example = (scenario.loss, rows(Turn(0, 0)))
    with pytest.raises(
        aliquot.OptionError, match=rf"(?s){cause}.*test_splitting.py:\d+: .*# at fault"
    ):
        aliquot.prepare(model, optimizer, pipeline=2, example=example)
    assert_identical(model.state_dict(), scenario.fresh()[0].state_dict())


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": 3}, "pipeline=3 does not divide 4 ranks; use 1, 2 or 4"),
        ({"pipeline": 2, "example": None}, "needs example="),
        ({"pipeline": 2, "cuts": ["2", "4"]}, "cuts makes 3 stages"),
        ({"pipeline": 2, "cuts": "0"}, "no weights"),
        ({"pipeline": 2, "cuts": "0", "example": None}, "no weights"),
        ({"pipeline": 4, "cuts": ["1", "4", "3"]}, "in the order"),
        ({"pipeline": 2, "cuts": "3.upp"}, 'the nearest is "3.up"'),
        ({"pipeline": 2, "replicas": [2, 1]}, "the sum of replicas, 3, does not divide 4 ranks"),
        ({"pipeline": 2, "replicas": [4]}, "for each of the 2 stages"),
        ({"pipeline": 2, "schedule": "zero_bubble"}, "zero-bubble"),
        ({"pipeline": 2, "vertical_sync": True}, 'only "pipedream"'),
        ({"pipeline": 2, "schedule": "pipedream", "max_grad_norm": 1}, "synchronous schedule"),
        ({"pipeline": 2, "schedule": "pipedream-2bw", "precision": "fp16"}, "or bf16"),
        ({"pipeline": 0}, "at least 1"),
    ],
)
def test_options_that_are_refused(options, message):
    with pytest.raises(aliquot.OptionError, match=message):
        Staged().prepared(**options)


@pytest.mark.ranks(2)
def test_too_few_layers():
    with pytest.raises(aliquot.OptionError, match=r"needs 4 stages.*at most 3"):
        Staged(lambda: tower(1)).prepared(pipeline=2, schedule="interleaved")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["pipeline", "tensor"])
def test_ranks_with_one_data_rank_must_be_given_the_same_batches(axis):
    plan = {"tensor_plan": {"*.up": "column", "*.down": "row"}} if axis == "tensor" else {}
    model, optimizer = Staged().prepared(**{axis: 2}, **plan)
    nearly = torch.zeros(2000, 9)
    nearly[1001, 4] = rank()
    for batch in (nearly, {"labels": nearly.numpy()}, (rows(Turn(0, 0)), rank())):
        with pytest.raises(aliquot.Error, match=r"different data.*data_rank"):
            aliquot.train_step(model, optimizer, squares, [batch])
    with pytest.raises(aliquot.Error, match="different numbers"):
        aliquot.train_step(model, optimizer, squares, [rows(Turn(0, 0))] * (1 + rank()))
    aliquot.train_step(model, optimizer, squares, [rows(Turn(0, 0))])
    assert aliquot.stats(model).steps == 1


@pytest.mark.ranks(2)
def test_zero_bubble_runs_a_checkpointed_function_again_only_once():
    def build():
        return nn.Sequential(nn.Linear(9, 9), nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9)))

    def loss(model, x):
        return squares(
            lambda x: checkpoint(lambda h: model[1](h).sin(), model[0](x), use_reentrant=False), x
        )

    model, _, expected = Staged(build, loss, lambda turn: turn.numbers(8, 9)).check(
        pipeline=2, schedule="zero-bubble"
    )
    assert model[1][1].num_batches_tracked == expected[1][1].num_batches_tracked
