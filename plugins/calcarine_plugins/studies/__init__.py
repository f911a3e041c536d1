from calcarine import StudySpec, hookimpl


@hookimpl
def calcarine_studies() -> list[StudySpec]:
    return [
        StudySpec(
            "recovery",
            f"{__name__}.recovery:run",
            "With each model standing in for the brain, how often does each metric pick that model?",
        )
    ]
