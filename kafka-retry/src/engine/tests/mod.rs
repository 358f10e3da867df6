mod codec;
mod model;
mod scheduling;
mod simulation;
