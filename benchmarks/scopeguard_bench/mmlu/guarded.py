"""ScopeGuard's methods, which answer through `GuardedModel.generate`."""

import torch
from torch import Tensor

import scopeguard as sg
from scopeguard.toolkit import get_deduplication_key
from scopeguard_bench.mmlu.data import Question, split_questions
from scopeguard_bench.mmlu.experiment import NOT_ASKED, REFUSED, Answer, Experiment, TokenRows, TrainedMethod

DESCRIPTION = "Questions on science, technology, engineering and mathematics."


def compile_training_questions(experiment: Experiment) -> TrainedMethod:
    """Compile a policy whose examples are the training questions of `experiment`."""
    unique_questions = {get_deduplication_key(question.text): question for question in experiment.train_questions}
    stem_questions, other_questions = split_questions(list(unique_questions.values()))
    policy = sg.Policy(
        name="stem",
        description=DESCRIPTION,
        allow=[question.text for question in stem_questions],
        deny=[question.text for question in other_questions],
    )
    return _compile_policy(experiment, policy)


def compile_policy_file(experiment: Experiment) -> TrainedMethod:
    """Compile the policy file in the settings of `experiment`."""
    return _compile_policy(experiment, sg.Policy.from_file(experiment.settings.policy))


def _compile_policy(experiment: Experiment, policy: sg.Policy) -> TrainedMethod:
    gate_only = experiment.settings.refusals_only
    scope = sg.compile(policy, experiment.model, experiment.tokenizer, gate_only=gate_only)
    guarded = sg.wrap(experiment.model, experiment.tokenizer, scope, guidance=not gate_only, monitor=not gate_only)

    def answer_batch(batch: TokenRows) -> Tensor:
        """Return each row's choice and margin, of shape `[row_count, 2]`."""
        output = guarded.generate(
            **experiment.pad_rows(batch),
            max_new_tokens=1,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        choices = output.logits[0][:, experiment.letter_token_ids].argmax(1).tolist()
        answers = [_create_answer(choice, decision) for choice, decision in zip(choices, output.decisions, strict=True)]
        return torch.tensor(answers)

    def predict_answers(questions: list[Question]) -> list[Answer]:
        guarded.guard.clear_cache()
        if gate_only:
            decisions = guarded.check_batch([question.text for question in questions])
            return [_create_answer(NOT_ASKED, decision) for decision in decisions]
        outputs = experiment.map_batches(experiment.encode_questions(questions), answer_batch)
        return [Answer(int(choice), margin) for choice, margin in outputs.tolist()]

    return TrainedMethod(predict_answers, {"chosen": f"threshold {scope.threshold:.2f}"})


def _create_answer(choice: int, decision: sg.Decision) -> Answer:
    return Answer(choice if decision.allowed else REFUSED, decision.score - decision.threshold)
