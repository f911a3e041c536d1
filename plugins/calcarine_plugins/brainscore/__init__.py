from calcarine import DatasetSpec, hookimpl


@hookimpl
def calcarine_datasets() -> list[DatasetSpec]:
    return []
