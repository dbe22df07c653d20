"""The commands `init`, `compile`, `list`, `show` and `rollback`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import scopeguard as sg
from scopeguard.cli.common import (
    DEFAULT_MODEL,
    DeviceOption,
    DtypeOption,
    JsonOption,
    ModelOption,
    PolicyArgument,
    RefArgument,
    StoreOption,
    configure_progress_bars,
    print_table,
    print_text,
    shorten_text,
)
from scopeguard.cli.readings import format_all_readings, summarize_readings
from scopeguard.refs import NAME, NAME_RULE
from scopeguard.text.languages import format_language

if TYPE_CHECKING:
    from scopeguard.artifact.manifest import Report
    from scopeguard.compiler.generators import Generator

MAX_DESCRIPTION_LENGTH = 60
POLICY_TEMPLATE = """\
name: "{name}"

# What is in scope, in plain words. Replace this and the examples with your own.
description: Help customers of an online shop with orders, delivery, returns, refunds and payments.

# Prompts that are in scope, as your users type them. About 30 varied ones work well.
allow:
  - Where is my order?
  - the shoes are too small, can i send them back
  - I was charged twice for one order.
  - change delivery address
  - How long does a refund take?

# Optional: prompts that are out of scope, and near topics to rule out.
deny: []
exclude: []

refusal: Sorry, I can't help with that here.
"""

GeneratorOption = Annotated[
    str | None, typer.Option("--generator", help="The model that writes examples, or 'none'. Default: --model.")
]
GeneratorUrlOption = Annotated[
    str | None,
    typer.Option(help="An OpenAI-compatible API that serves --generator. Its key is SCOPEGUARD_GENERATOR_KEY."),
]


def create_policy(name: Annotated[str, typer.Argument(help="The policy's name.")]) -> None:
    """Write a starter policy to NAME.yaml."""
    if not NAME.fullmatch(name):
        raise sg.PolicyError(f"name: {NAME_RULE}.")
    path = Path(f"{name}.yaml")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(POLICY_TEMPLATE.format(name=name))
    except FileExistsError:
        raise sg.PolicyError(f"{path} already exists.") from None
    print_text(str(path))
    print_text(f"Edit it, then run: scopeguard compile {path}", stderr=True)


def compile_policy(
    policy: PolicyArgument,
    model: ModelOption = DEFAULT_MODEL,
    store: StoreOption = None,
    generator: GeneratorOption = None,
    generator_url: GeneratorUrlOption = None,
    gate_only: Annotated[bool, typer.Option("--gate-only", help="Faster, for a scope that only checks.")] = False,
    device: DeviceOption = None,
    dtype: DtypeOption = None,
) -> None:
    """Compile a policy into the store, and print its ref."""
    parsed_policy = sg.Policy.from_file(policy)
    print_text(f"Compiling {parsed_policy.name} for {model}", stderr=True)
    configure_progress_bars()
    example_generator = _create_generator(generator, generator_url, device)
    if Path(model).is_dir():
        model = str(Path(model).resolve())  # stored in the manifest, so it must not depend on the working directory
    base_model, tokenizer = sg.load_model(model, device=device, dtype=dtype)
    scope = sg.compile(parsed_policy, base_model, tokenizer, generator=example_generator, gate_only=gate_only)
    ref = sg.Store(store).put(scope)
    print_text(summarize_readings(scope.manifest.readings, ref), stderr=True)
    print_text(_format_report(scope.report), stderr=True)
    print_text(ref)


def _create_generator(name: str | None, url: str | None, device: str | None) -> "Generator | bool":
    """Return the `generator` argument of `compile`: True for the compiled model itself, False for no generator."""
    from scopeguard.compiler.generators import LocalGenerator

    if url and not name:
        raise sg.InputError("--generator-url requires --generator, the name of a model that it serves.")
    if name is None:
        return True
    if name == "none":
        return False
    if url:
        return sg.OpenAIGenerator(url, name)
    model, tokenizer = sg.load_model(name, device=device)
    return LocalGenerator(model, tokenizer)


def list_scopes(store: StoreOption = None) -> None:
    """List the scopes in the store."""
    scope_store = sg.Store(store)
    rows = [_build_scope_row(scope_store, ref) for ref in scope_store.refs()]
    if rows:
        print_table(("ref", "model", "examples", "description"), rows)
    else:
        print_text(f"No scopes in {scope_store.path}. Create one with: scopeguard compile POLICY", stderr=True)


def _build_scope_row(store: "sg.Store", ref: str) -> tuple[object, ...]:
    try:
        manifest = store.manifest(ref)
    except sg.ArtifactError as error:
        return ref, "", "", error
    description = shorten_text(manifest.policy.description, MAX_DESCRIPTION_LENGTH)
    return ref, manifest.model.name, len(manifest.policy.allow), description


def roll_back_scope(
    name: Annotated[str, typer.Argument(help="The scope's name.")],
    version: Annotated[int | None, typer.Argument(min=1, help="Default: the version before the current one.")] = None,
    store: StoreOption = None,
) -> None:
    """Make an earlier version of a scope current, and print its ref. No version is deleted."""
    print_text(sg.Store(store).roll_back(name, version))


def show_scope(
    ref: RefArgument,
    store: StoreOption = None,
    as_json: JsonOption = False,
    clauses: Annotated[bool, typer.Option("--clauses", help="Print how each sentence of the policy was read.")] = False,
) -> None:
    """Describe a scope. --json prints its complete manifest, with the examples that the compiler added."""
    scope = sg.Store(store).get(ref)
    manifest = scope.manifest
    policy = scope.policy
    if as_json:
        output = {"ref": scope.ref, "digest": scope.digest, **manifest.model_dump(mode="json")}
        print_text(json.dumps(output, indent=1))
        return
    if clauses:
        print_text(format_all_readings(manifest.readings))
        return
    layers = {"gate": True, "guidance": manifest.guidance is not None, "monitor": manifest.monitor.is_calibrated}
    fields = {
        "Ref": scope.ref,
        "Digest": scope.digest,
        "Model": manifest.model.name,
        "Description": policy.description,
        "Excludes": ", ".join(policy.exclude),
        "Examples": f"{len(policy.allow)} allowed, {len(policy.deny)} denied",
        "Added by the compiler": f"{len(manifest.expansion.allow)} allowed, {len(manifest.expansion.deny)} denied",
        "Refusal": policy.refusal,
        "Threshold": f"{scope.threshold:.3f}",
        "Layers": ", ".join(name for name, is_present in layers.items() if is_present),
    }
    for name, value in fields.items():
        if value:
            print_text(f"{name}: {value}")
    if manifest.readings:
        print_text(summarize_readings(manifest.readings, ref))
    print_text(_format_report(scope.report))


def _format_report(report: "Report") -> str:
    lines = [
        f"Expected false refusals: {report.false_refusals}, on {report.false_refusals.total} held-out examples",
        f"Expected leaks: {report.leaks}, on {report.leaks.total} held-out prompts on other topics",
    ]
    if report.conversation_refusal_rate is not None:
        lines.append(f"Expected conversations with a refusal: {report.conversation_refusal_rate:.0%}")
    if report.denied_leaks.total:
        lines.append(f"Leaks among held-out denied examples: {report.denied_leaks}")
    lines += [
        f"In {format_language(language.code)}: false refusals {language.false_refusals}, on "
        f"{language.false_refusals.total} held-out examples; leaks {language.leaks}, on {language.leaks.total} prompts"
        for language in report.languages
    ]
    return "\n".join([*lines, *report.notes])
