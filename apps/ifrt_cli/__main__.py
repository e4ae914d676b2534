"""`python -m ifrt_cli` is `ifrt`."""

from ifrt_cli import main

if __name__ == "__main__":
    main(prog_name="ifrt")
