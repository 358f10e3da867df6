fn main() -> std::process::ExitCode {
    lag_ui::main()
}
