package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "interop/gen/amends/v1"
)

const participantName = "wallet"

type participant struct {
	pb.UnimplementedParticipantServiceServer // Batch and Forget
	db                                       *bolt.DB
}

func serve(address, database string) error {
	db, err := bolt.Open(database, 0o600, nil)
	if err != nil {
		return err
	}
	defer db.Close()
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	pb.RegisterParticipantServiceServer(server, &participant{db: db})
	return server.Serve(listener)
}

func (p *participant) Execute(_ context.Context, request *pb.ExecuteRequest) (*pb.ExecuteResponse, error) {
	response, failure := handle(p.db, "execute", request.GetCommand(), execute)
	if failure != nil {
		response = &pb.ExecuteResponse{Outcome: &pb.ExecuteResponse_Error{Error: failure}}
	}
	return response, nil
}

func (p *participant) Confirm(_ context.Context, request *pb.ConfirmRequest) (*pb.ConfirmResponse, error) {
	response, failure := handle(p.db, "confirm", request.GetCommand(), confirm)
	if failure != nil {
		response = &pb.ConfirmResponse{Outcome: &pb.ConfirmResponse_Error{Error: failure}}
	}
	return response, nil
}

func (p *participant) Compensate(_ context.Context, request *pb.CompensateRequest) (*pb.CompensateResponse, error) {
	response, failure := handle(p.db, "compensate", request.GetCommand(), compensate)
	if failure != nil {
		response = &pb.CompensateResponse{Outcome: &pb.CompensateResponse_Error{Error: failure}}
	}
	return response, nil
}

// handle applies one column of the guard table, in one span and one database transaction.
func handle[Response proto.Message](
	db *bolt.DB, phase string, c *pb.Command, column func(*bolt.Tx, *record, *pb.Command) (Response, error),
) (response Response, failure *pb.Error) {
	if c.GetParticipant() != participantName {
		return response, &pb.Error{Code: "wrong_participant", Message: "this is " + participantName}
	}
	carrier := propagation.MapCarrier{"traceparent": c.Traceparent, "tracestate": c.Tracestate}
	parent := propagation.TraceContext{}.Extract(context.Background(), carrier)
	_, span := tracer.Start(parent, fmt.Sprintf("%s %s.%s", phase, c.Participant, c.Action))
	defer span.End()
	span.SetAttributes(
		attribute.String("amends.transaction.id", c.TransactionId),
		attribute.String("amends.step", c.Step),
		attribute.String("amends.key", c.Key),
	)

	// bbolt has one writer at a time, so commands for one key take turns.
	err := db.Update(func(tx *bolt.Tx) (err error) {
		if time.Now().After(c.ExpireTime.AsTime()) {
			return errors.New("the command has expired")
		}
		var r record
		if err = load(tx, "records", c.Key, &r); err != nil {
			return err
		}
		if response, err = column(tx, &r, c); err != nil || r.State == none {
			return err
		}
		return store(tx, "records", c.Key, r)
	})
	if err != nil {
		span.SetAttributes(attribute.String("amends.outcome", "error"))
		span.SetStatus(codes.Error, "")
		return response, &pb.Error{Code: "failed", Message: err.Error()}
	}
	message := response.ProtoReflect()
	outcome := message.WhichOneof(message.Descriptor().Oneofs().ByName("outcome"))
	span.SetAttributes(attribute.String("amends.outcome", string(outcome.Name())))
	return response, nil
}

// load leaves value as it is where nothing is stored.
func load(tx *bolt.Tx, bucket, key string, value any) error {
	if b := tx.Bucket([]byte(bucket)); b != nil {
		if data := b.Get([]byte(key)); data != nil {
			return json.Unmarshal(data, value)
		}
	}
	return nil
}

func store(tx *bolt.Tx, bucket, key string, value any) error {
	b, err := tx.CreateBucketIfNotExists([]byte(bucket))
	if err != nil {
		return err
	}
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return b.Put([]byte(key), data)
}
