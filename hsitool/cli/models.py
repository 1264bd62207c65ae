from hsitool.cli import tables
from hsitool.cli.options import Json


def models(as_json: Json = False) -> None:
    """List the models, with their options and training defaults.

    \b
    Example:
      hsitool models --json
    """
    from hsitool.models.registry import list_models

    if as_json:
        tables.print_json(list_models())
    else:
        tables.print_tables(list_models())
