// Places an order through pgx. The argument is a database URL.
package main

import (
	"context"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
)

func main() {
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	err = pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "INSERT INTO orders (id) VALUES ($1)", 42); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, "SELECT outbox.emit('Order', $1::bigint, 'OrderPlaced', $2, $3)",
			42, `{"total": 60000}`, `{"tenant": "a"}`)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}
