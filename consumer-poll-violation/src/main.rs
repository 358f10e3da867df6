fn main() -> std::process::ExitCode {
    consumer_poll_violation::main()
}
