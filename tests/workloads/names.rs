// Functions with every kind of Rust name: in a module, generic, of a trait, and a closure.
mod store {
    pub struct Table<Item>(pub Vec<Item>);

    impl<Item: Clone> Table<Item> {
        pub fn fill(&mut self, item: Item, count: usize) {
            (0..count).for_each(|_| self.0.push(item.clone()));
        }
    }

    impl<Item> std::fmt::Display for Table<Item> {
        fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(out, "{} items", self.0.len())
        }
    }
}

fn main() {
    let mut table = store::Table(Vec::new());
    table.fill(7u64, 1000);
    println!("{table}");
}
