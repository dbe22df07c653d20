from types import SimpleNamespace

import torch
from scopeguard_bench.mmlu.training import search_learning_rate


def test_learning_rate_search_restarts_from_initial_weights_and_keeps_the_best():
    model = torch.nn.Linear(2, 3, bias=False, dtype=torch.bfloat16)
    model.weight.data.fill_(1)
    experiment = SimpleNamespace(
        model=model,
        cache_directory=None,
        answer_questions=None,
        compute_tuning_error=lambda _: abs(model.weight[0, 0].item() - 3),
    )
    trained_method = search_learning_rate(experiment, (1, 2, 4), model.weight.data.add_)
    assert trained_method.notes["tuning_errors"] == {1: 1, 2: 0, 4: 2}
    assert (model.weight == 3).all()
