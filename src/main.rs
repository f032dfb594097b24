//! The `yolotrain` program.

fn main() -> std::process::ExitCode {
    yolotrain::run_command_line()
}
