"""Registers the model in each of LightLLM's processes, and in the first one starts the server."""

from argparse import ArgumentParser

from lightllm.models.registry import ModelRegistry
from lightllm.server.api_cli import add_cli_args
from lightllm.server.api_server import launch_server
from lightllm.server.core.objs.start_args_type import StartArgs

from pyops.integrations.lightllm._model import PyopsGptOssModel
from pyops.integrations.lightllm._support import check_model, check_options, warn_if_untested

# Of two classes for one model type, LightLLM takes the one that has a condition.
ModelRegistry("gpt_oss", condition=lambda config: True)(PyopsGptOssModel)


def main() -> None:
    warn_if_untested()
    parser = ArgumentParser(prog=f"python -m {__package__}", description="LightLLM's server, with GPT-OSS on pyops.")
    add_cli_args(parser)
    parser.set_defaults(data_type="bfloat16")  # LightLLM takes float16 if config.json names no dtype.
    args = parser.parse_args()
    if args.run_mode in ("normal", "prefill", "decode"):  # The others run no language model.
        try:
            check_options(args, parser)
            check_model(args)
        except ValueError as error:
            parser.exit(2, f"{parser.prog}: error: {error}\n")
    launch_server(StartArgs(**vars(args)))


if __name__ == "__main__":
    main()
