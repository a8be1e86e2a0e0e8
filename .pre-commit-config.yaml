# The hooks use the project's own environment, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: ruff-format
        name: ruff format
        entry: uv run ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
      - id: mypy
        name: mypy
        entry: uv run mypy
        language: system
        files: ^rejelly_nb/
        pass_filenames: false
      - id: lint-imports
        name: import layers
        entry: uv run lint-imports
        language: system
        files: ^rejelly_nb/
        pass_filenames: false
      - id: labextension
        name: tsc and biome
        entry: npm --prefix labextension run check
        language: system
        files: ^labextension/
        pass_filenames: false
