fn main() -> std::process::ExitCode {
    consumer_rebalance::main()
}
