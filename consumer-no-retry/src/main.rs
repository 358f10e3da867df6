fn main() -> std::process::ExitCode {
    consumer_no_retry::main()
}
