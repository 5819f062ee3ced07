//! The `hsatrace` binary.

fn main() -> std::process::ExitCode {
    hsatrace::cli::main()
}
