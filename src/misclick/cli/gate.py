"""`misclick gate`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import misclick
from misclick.cli.capture import BaseUrlOption, MoreOptions, ProfileOption, parse_model_options
from misclick.cli.output import (
    JsonOption,
    MethodNames,
    Plugins,
    ReviewerPaths,
    load_plugins,
    parse_name_list,
    print_result,
)
from misclick.cli.score import FieldNames, RecordPaths, parse_field_options
from misclick.errors import InputError

app = typer.Typer(no_args_is_help=True, help="Execute or defer each click, at a certified miss rate.")

GateFile = Annotated[Path, typer.Argument(metavar="GATE", help="A file that `gate fit` wrote.")]
RecordPath = Annotated[
    Path, typer.Argument(metavar="PATH", help="A record file, a run, or a directory of either.")
]
WhichLevel = Annotated[
    str | None, typer.Option(metavar="R", help="Which of the gate's levels. [default: the strictest]")
]
State = Annotated[Path | None, typer.Option(metavar="FILE", help="The alarm's state. [default: GATE.state]")]
Host = Annotated[str, typer.Option(help="Any but loopback needs a token in $MISCLICK_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65_535, metavar="N", help="0 takes any that is free.")]


@app.command()
def fit(
    paths: RecordPaths,
    risk: Annotated[
        list[str],
        typer.Option(
            metavar="R", help="The highest miss rate among executed clicks, such as 0.05. Repeat for more."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="GATE", help="The file to write.")],
    confidence: Annotated[float, typer.Option(help="The probability that the certificate is right.")] = 0.95,
    own_click: Annotated[
        bool, typer.Option("--own-click", help="Never swap the agent's click for a better candidate.")
    ] = False,
    methods: MethodNames = None,
    cell: Annotated[
        str | None, typer.Option(metavar="MODEL/DATASET", help="Which cell, where PATH holds several.")
    ] = None,
    seed: Annotated[
        int, typer.Option(help="Splits records; trying several voids the certificate. A log ignores it.")
    ] = 0,
    reviewers: ReviewerPaths = None,
    reviewer_price: Annotated[
        float, typer.Option(help="The price of a call to a reviewer, in calls to the agent's model.")
    ] = 1.0,
    fields: FieldNames = None,
    plugin: Plugins = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a gate on a labelled log or records, and print its certificate."""
    load_plugins(plugin)
    risks = [parse_risk(text) for listed in risk for text in parse_name_list(listed) or ()]
    gate = misclick.fit_gate(
        paths if len(paths) > 1 else paths[0],
        risks,
        confidence=confidence,
        own_click=own_click,
        methods=parse_name_list(methods),
        cell=cell,
        seed=seed,
        reviewers=reviewers,
        reviewer_price=reviewer_price,
        fields=parse_field_options(fields),
    )
    gate.save(out)
    print_result(f"{gate.summary()}\n\nWrote {out}", gate.to_dict() | {"path": out}, as_json)


@app.command()
def decide(
    gate: Annotated[str, typer.Argument(metavar="GATE", help="A file that `gate fit` wrote, or `starter`.")],
    path: RecordPath,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The file to write.")],
    risk: WhichLevel = None,
    reviewers: ReviewerPaths = None,
    fields: FieldNames = None,
    plugin: Plugins = None,
    as_json: JsonOption = False,
) -> None:
    """Execute or defer the click of each record."""
    load_plugins(plugin)
    table = misclick.decide_file(
        gate,
        path,
        out,
        risk=None if risk is None else parse_risk(risk),
        reviewers=reviewers,
        fields=parse_field_options(fields),
    )
    causes = dict(table.filter(action="defer")["cause"].value_counts().sort("cause").iter_rows())
    executed = len(table) - sum(causes.values())
    lines = [f"Wrote {out} (click: {executed:,}, defer: {len(table) - executed:,})"]
    if uncertified_count := len(table.filter(action="click", certified=False)):
        lines.append(f"  {uncertified_count:,} of the executed clicks are not certified")
    for cause, count in causes.items():
        example = "" if cause == "doubtful" else f" ({table.filter(cause=cause)['reason'][0]})"
        lines.append(f"  {count:,} {cause}{example}")
    print_result(
        "\n".join(lines),
        {"path": out, "items": len(table), "executed": executed, "deferred": causes},
        as_json,
    )


@app.command()
def serve(
    gate: Annotated[
        Path | None,
        typer.Argument(
            metavar="GATE",
            help="A file that `gate fit` wrote. [default: the starter gate; none with --shadow]",
        ),
    ] = None,
    port: Port = 8765,
    host: Host = "127.0.0.1",
    risk: WhichLevel = None,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="The model that /check asks, as for `capture`.")
    ] = None,
    profile: ProfileOption = None,
    base_url: BaseUrlOption = None,
    option: MoreOptions = None,
    reviewer: Annotated[
        list[str] | None, typer.Option(metavar="M", help="A second model that /check asks. Repeatable.")
    ] = None,
    deadline: Annotated[float, typer.Option(help="Seconds after which /check defers.")] = 30,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Execute every click, and judge it in the background.")
    ] = False,
    log: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Log /check's decisions and screenshots.")
    ] = None,
    log_megabytes: Annotated[float, typer.Option(help="The log's maximum size.")] = 1_000,
    log_share: Annotated[float, typer.Option(help="The probability that a decision is logged.")] = 1,
    audit_share: Annotated[
        float, typer.Option(help="The probability that a logged, executed click is marked as an audit.")
    ] = 0.05,
    methods: Annotated[
        str | None, typer.Option(metavar="A,B", help="Limits the evidence, except what a fitted gate needs.")
    ] = None,
    state: State = None,
    warn_only: Annotated[
        bool, typer.Option("--warn-only", help="Keep executing clicks when the certificate is stale.")
    ] = False,
    plugin: Plugins = None,
    as_json: JsonOption = False,
) -> None:
    """Serve decisions over HTTP."""
    load_plugins(plugin)
    serve_guard, options = misclick.serve, parse_model_options(option, profile=profile, base_url=base_url)
    if options and not model:
        raise InputError("model options were given without a model", "Add --model.")

    def print_address(url: str) -> None:
        from misclick.server.live.routes import get_live_url

        text = f"Serving {url} (see {url}/docs)\nWatch its clicks at {get_live_url(url, '/live/')}"
        print_server_address(text, url, as_json)

    with misclick.Guard(
        gate or (None if shadow else misclick.load_starter_gate()),
        misclick.connect(model, **options) if model else None,
        reviewer=reviewer,
        risk=None if risk is None else parse_risk(risk),
        shadow=shadow,
        deadline=deadline,
        log=log,
        log_megabytes=log_megabytes,
        log_share=log_share,
        audit_share=audit_share,
        methods=parse_name_list(methods),
        state=state,
        defer_when_stale=not warn_only,
    ) as guard:
        serve_guard(guard, host=host, port=port, ready=print_address)


@app.command()
def alarm(
    gate: GateFile,
    reset: Annotated[bool, typer.Option("--reset", help="Clear the alarm, and restart its tests.")] = False,
    state: State = None,
    plugin: Plugins = None,
    as_json: JsonOption = False,
) -> None:
    """Show whether a gate's certificate has gone stale, or reset its alarm."""
    load_plugins(plugin)
    statuses = misclick.alarm_status(gate, state=state, reset=reset)
    lines = [
        f"Risk {risk:g}: {f'STALE: {status.reason}' if status.stale else 'no alarm'}"
        f"{'; drift suspected' if status.drift_suspected else ''} "
        f"(decisions: {status.screens:,}, outcomes: {status.outcomes:,}, misses: {status.misses:,})"
        for risk, status in statuses.items()
    ]
    print_result(
        "\n".join(lines), [{"risk": risk, **asdict(status)} for risk, status in statuses.items()], as_json
    )


def print_server_address(text: str, url: str, as_json: bool) -> None:
    print_result(text, {"url": url}, as_json)
    sys.stdout.flush()


def parse_risk(text: str) -> float:
    try:
        return round(float(text[:-1]) / 100, 12) if text.endswith("%") else float(text)
    except ValueError:
        raise InputError(f"{text!r} is not a risk", "Write 0.05 or 5%.", field="--risk") from None
