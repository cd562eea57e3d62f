"""Tests of the networks against the equations in their papers, and of training and stored weights."""

import numpy as np
import pytest
import torch
from support.factories import get_trained_predictor, make_simulated_study
from torch.optim.optimizer import register_optimizer_step_pre_hook

import chartcast
from chartcast.core.errors import ModelError
from chartcast.core.features import Examples
from chartcast.core.reason_codes import Code
from chartcast.core.sharded_dataset import ShardedDataset
from chartcast.features import Featurizer
from chartcast.models.networks import hybrid, lstm, resnet
from chartcast.models.networks.batches import Batch, BatchLoader, InputDimensions, TargetBatch
from chartcast.models.networks.time_lstm import TimeAwareLstm, TimeLstm, TimeLstmSettings
from chartcast.workflow.dataset import Dataset

THREE_LABELS = InputDimensions(table_width=1, channel_count=1, step_width=4, group_index=[0, 1, 2])


def make_random_batch(step_width, lengths=(1, 3, 5, 2)):
    generator = torch.Generator().manual_seed(0)
    steps = torch.randn(len(lengths), max(lengths), step_width, generator=generator, dtype=torch.float64)
    gaps = 900 * torch.rand(steps.shape[:2], generator=generator, dtype=torch.float64)
    return Batch(None, None, steps, gaps, torch.tensor(lengths))


def make_random_targets(batch, target_count=3):
    values = (torch.rand(*batch.gaps.shape, target_count, generator=torch.Generator().manual_seed(1)) < 0.4).double()
    mask = (torch.arange(values.shape[1]) < batch.lengths[:, None])[..., None].expand_as(values).double()
    last_step = torch.arange(len(values)), batch.lengths - 1
    return TargetBatch(values[last_step], mask[last_step], values, mask)


def compute_reference_states(weights, batch):
    """Run the paper's cell in a plain loop. `P` is a separate matrix here, and only the forget gate has one."""
    states = []
    for steps, gaps in zip(batch.steps, batch.gaps, strict=True):
        h = c = torch.zeros(len(weights["P"]), dtype=torch.float64)
        states.append([])
        for x, d in zip(steps, gaps, strict=True):
            p = torch.stack([d / 60, (d / 180) ** 2, (d / 365) ** 3])
            i, f, g, o = (weights["W"] @ x + weights["U"] @ h + weights["b"]).chunk(4)
            c = torch.sigmoid(f + weights["P"] @ p) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o) * torch.tanh(c)
            states[-1].append(h)
    return torch.stack([torch.stack(row_states) for row_states in states])


def to_paper_notation(input_weights, recurrent_weights, bias):
    hidden_size = recurrent_weights.shape[1]
    gap_weights = input_weights[hidden_size : 2 * hidden_size, -3:]
    return {"W": input_weights[:, :-3], "P": gap_weights, "U": recurrent_weights, "b": bias}


def build_diagnoses_examples(settings):
    dataset = Dataset.load(make_simulated_study("diagnoses"))
    features = Featurizer.fit(dataset.cohort, settings.get_feature_set()).transform(dataset.cohort)
    return Examples(features, dataset.task.build_targets(dataset.cohort), dataset.cohort["group"]), dataset.cohort


@pytest.mark.parametrize("is_trained", [False, True])
def test_fused_cell_matches_reference_loop_in_outputs_and_gradients(is_trained):
    settings = TimeLstmSettings(hidden=8, epochs=3, weight_decay=1)
    if is_trained:
        examples, _ = build_diagnoses_examples(settings)
        model = TimeLstm.fit(settings, ShardedDataset.from_examples(examples), examples, 0)
        network = model.network.requires_grad_(True)
    else:
        network = TimeAwareLstm(settings, InputDimensions(1, 1, 6, [0])).double()
        torch.nn.init.normal_(network.cell.weight_ih_l0[8:16, -3:], std=0.1)
    cell, batch = network.cell, make_random_batch(network.cell.input_size - 3)
    cell_weights = to_paper_notation(cell.weight_ih_l0, cell.weight_hh_l0, cell.bias_ih_l0 + cell.bias_hh_l0)
    reference_weights = {name: weight.detach().clone().requires_grad_() for name, weight in cell_weights.items()}
    assert reference_weights["P"].abs().min() > 0

    actual, expected = network.compute_hidden_states(batch), compute_reference_states(reference_weights, batch)
    torch.testing.assert_close(actual, expected)
    actual.square().sum().backward()
    expected.square().sum().backward()
    cell_gradients = to_paper_notation(cell.weight_ih_l0.grad, cell.weight_hh_l0.grad, cell.bias_ih_l0.grad)
    for name, gradient in cell_gradients.items():
        torch.testing.assert_close(gradient, reference_weights[name].grad)
    for matrix in (cell.weight_ih_l0, cell.weight_ih_l0.grad):
        assert not matrix[:8, -3:].any() and not matrix[16:, -3:].any()


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_padding_does_not_change_logits_or_loss(pooling):
    network = TimeAwareLstm(TimeLstmSettings(hidden=8, pooling=pooling), THREE_LABELS).double().eval()
    batch = make_random_batch(4)
    targets, row_losses = make_random_targets(batch), []
    for row, length in enumerate(batch.lengths):
        unpadded = Batch(None, None, batch.steps[[row], :length], batch.gaps[[row], :length], length[None])
        torch.testing.assert_close(network(unpadded)[0], network(batch)[row])
        step_targets = targets.step_values[[row], :length], targets.step_weight[[row], :length]
        row_targets = TargetBatch(targets.values[[row]], targets.weight[[row]], *step_targets)
        row_losses.append(network.compute_loss(unpadded, row_targets))
    torch.testing.assert_close(network.compute_loss(batch, targets), torch.stack(row_losses).mean())


def test_loss_replicates_targets_at_every_visit_with_weight_alpha():
    network = TimeAwareLstm(TimeLstmSettings(hidden=8, alpha=0.3), THREE_LABELS).double().eval()
    batch = make_random_batch(4, lengths=(4,))
    targets = make_random_targets(batch)
    y, p = targets.step_values[0], network.head(network.compute_hidden_states(batch))[0].sigmoid()
    visit_losses = -(y * p.log() + (1 - y) * (1 - p).log()).sum(1)
    expected = 0.3 * visit_losses.mean() + 0.7 * visit_losses[-1]
    torch.testing.assert_close(network.compute_loss(batch, targets), expected)


def test_load_targets_gives_each_recent_visit_its_own_labels():
    examples, cohort = build_diagnoses_examples(TimeLstmSettings(max_visits=3))
    rows = np.arange(60)
    loader = BatchLoader(examples.features, torch.device("cpu"))
    targets, gaps = loader.load_targets(examples.targets, rows), loader.load_inputs(rows).gaps
    for row, position in enumerate(cohort["position"][rows]):
        visits = slice(position - min(cohort.visits.number[position], 2), position + 1)
        is_visit = targets.step_weight[row, :, 0] > 0
        np.testing.assert_array_equal(targets.step_values[row, is_visit], cohort.visits.labels[visits])
        np.testing.assert_allclose(gaps[row, is_visit], cohort.visits.gap[visits] / 86_400e6)


def test_hybrid_architecture_matches_paper():
    network = get_trained_predictor("hybrid", "survival").ensemble.members[0].model.network
    assert len(network.branches.lstm.layers) == 5
    assert [layer.out_features for layer in network.branches.lstm.dense[::2]] == [512, 256, 128, 64, 32, 16]
    for block in network.branches.resnet.blocks:
        assert [layer.kernel_size for layer in block.residual[::3]] == [(1, 1), (3, 3), (1, 1)]
    block = network.fusion.blocks[0]
    x = torch.randn(2, hybrid.FUSION_CHANNELS, hybrid.FUSION_LENGTH, dtype=torch.float64)
    assert [layer.kernel_size for layer in block.functions[0].parallel_convolutions] == [(1,), (3,), (5,)]
    torch.testing.assert_close(block(x), x + block.functions[0](x) + block.functions[1](x))


def test_paper_schedule_runs_every_epoch_at_paper_learning_rates(monkeypatch):
    for branch in (lstm.LstmBranch, resnet.ResNetBranch):
        monkeypatch.setattr(branch, "compute_loss", lambda *_: torch.zeros((), requires_grad=True))
    study = make_simulated_study("label", "hybrid", patients=80, schedule="paper", batch_size=100)
    learning_rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: learning_rates.append(optimizer.param_groups[0]["lr"])):
        chartcast.train(study, folds=0)
    expected = [
        np.repeat(0.001 * 0.5 ** np.arange(10), 10),
        np.repeat(0.001 * 0.5 ** np.arange(10), 50),
        np.repeat(0.0003 / 5.0 ** np.arange(5), 10),
    ]
    np.testing.assert_allclose(learning_rates, np.concatenate(expected))


def test_train_raises_when_loss_diverges():
    with pytest.raises(ModelError, match="diverged") as error:
        chartcast.train(make_simulated_study("label", "lstm", learning_rate=1e30), folds=0)
    assert error.value.diagnostic.code is Code.TRAINING_DIVERGED
    assert error.value.diagnostic.key == "model.learning_rate"


def test_train_preserves_global_random_state_and_thread_count():
    random_state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    chartcast.train(make_simulated_study("label", "resnet", members=2), folds=0)
    assert torch.equal(random_state, torch.get_rng_state())
    assert thread_count == torch.get_num_threads()


@pytest.mark.parametrize(
    ("key", "shape", "expected_message"),
    [
        ("head.shared.weight", (1, 8), "weight 'head.shared.weight' has shape (1, 8), expected (3, 8)"),
        ("head.base", None, "weight 'head.base' is missing"),
        ("head.base_logits", (3,), "weight 'head.base_logits' belongs to no layer"),
    ],
)
def test_restore_names_stored_key_of_invalid_weight(key, shape, expected_message):
    settings = TimeLstmSettings(hidden=8)
    state = TimeLstm(TimeAwareLstm(settings, THREE_LABELS), THREE_LABELS).state()
    if shape:
        state.arrays[key] = np.zeros(shape, np.float32)
    else:
        del state.arrays[key]
    with pytest.raises(ValueError) as error:
        TimeLstm.restore(settings, state)
    assert str(error.value) == expected_message


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model_name", ["hybrid", "time-lstm"])
def test_train_on_gpu_discriminates_and_restores_cudnn_flag(model_name):
    study = make_simulated_study("survival", model_name, device="cuda", epochs=10)
    assert chartcast.train(study, folds=2).metrics["auroc"][0] > 0.55
    assert not torch.backends.cudnn.deterministic
