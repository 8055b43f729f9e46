//! Stands in for AMD's `hipInfo`, on a machine with one card.

#![allow(non_snake_case, reason = "the program has that name")]

fn main() {
    print!("{:34}0\r\n{:34}AMD Radeon RX 5700 XT\r\n", "device#", "Name:");
    print!("{:34}gfx1010:xnack-\r\n", "gcnArchName:");
}
