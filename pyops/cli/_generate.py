"""`pyops generate`: streams one reply."""

import argparse
import io

from pyops._utils import hub
from pyops.cli._errors import CommandError
from pyops.cli._prompt import standard_input
from pyops.cli._sampling import choose_sampling
from pyops.cli._session import Session


@hub.listing_once()
def run(args: argparse.Namespace) -> None:
    # Whatever can be refused without the weights comes first: they may take minutes to download.
    session = Session(args)
    if args.system is not None and not session.prompter.is_chat:
        raise CommandError(
            "--system needs a chat template, which " + ("--raw skips" if args.raw else "the model lacks")
        )
    if args.prompt == "-":
        prompt = session.prompter.read(standard_input("PROMPT is -, but ")).removesuffix("\n")
    else:
        prompt = session.prompter.read(io.StringIO(args.prompt))
    if not prompt.strip():
        raise CommandError("PROMPT is empty")
    prompt_ids, sampling = session.prompter.encode([prompt]), choose_sampling(args, {})
    session.load()
    session.reply(prompt_ids, sampling)
